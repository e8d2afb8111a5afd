//! NCCL unloads a plugin with its last communicator. Threads and links outlive that, so the library
//! asks to stay.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
