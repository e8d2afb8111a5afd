//! Runs the Rust examples of the README and the manual as documentation tests.
//!
//! Each runs as a job of one rank. One that needs a GPU or a failure is a function, which is only
//! compiled. List a page here when it gets its first Rust example.

#[cfg(doctest)]
macro_rules! pages {
    ($($module:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $module {}
    )*};
}

#[cfg(doctest)]
pages! {
    algorithms: "docs/algorithms.md",
    collectives: "docs/collectives.md",
    configuration: "docs/configuration.md",
    extending: "docs/extending.md",
    failures: "docs/failures.md",
    gpu: "docs/gpu.md",
    in_network: "docs/in-network.md",
    numerics: "docs/numerics.md",
    one_sided: "docs/one-sided.md",
    readme: "README.md",
    recovery: "docs/recovery.md",
    simulation: "docs/simulation.md",
    tutorial: "docs/tutorial.md",
}
