//! The options of a group that change how its collectives run.

use allfold::{Algorithm, Collective, Options};

use crate::harness::options;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    Wide,
    Reproducible,
}

#[derive(Debug, Clone, Copy)]
pub struct Setting {
    pub algorithm: Option<Algorithm>,
    pub mode: Mode,
}

impl Setting {
    /// Every setting that a group accepts, with this algorithm forced.
    pub fn forcing(algorithm: Option<Algorithm>) -> Vec<Self> {
        let modes = [Mode::Plain, Mode::Wide, Mode::Reproducible];
        let settings = modes.into_iter().map(|mode| Self { algorithm, mode });
        settings.filter(|setting| setting.is_accepted()).collect()
    }

    /// Every setting that a group accepts.
    pub fn all() -> Vec<Self> {
        let forced = Algorithm::ALL.iter().copied().map(Some);
        [None].into_iter().chain(forced).flat_map(Self::forcing).collect()
    }

    fn is_accepted(self) -> bool {
        use Algorithm::*;
        let leaves_the_tree = matches!(self.algorithm, Some(Ring | Pipeline | Tree | Circulant));
        !(self.mode == Mode::Reproducible && leaves_the_tree)
    }

    pub fn options(self) -> Options {
        let options = match self.mode {
            Mode::Plain => options(),
            Mode::Wide => options().wide(true),
            Mode::Reproducible => options().reproducible(true),
        };
        self.algorithm.into_iter().fold(options, Options::algorithm)
    }
}

/// The algorithms that can do `collective`, in some group.
pub fn algorithms(collective: Collective) -> &'static [Algorithm] {
    use Algorithm::*;
    match collective {
        Collective::AllReduce => &[
            OneShot,
            Direct,
            SharedWindow,
            Ring,
            Tree,
            Binomial,
            RecursiveDoubling,
            HalvingDoubling,
            Circulant,
            TwoLevel,
        ],
        Collective::Reduce => &[Direct, Pipeline, Binomial],
        Collective::ReduceScatter => &[Direct, SharedWindow, Ring, Circulant],
        Collective::AllGather => &[Direct, SharedWindow, Ring, Circulant],
        Collective::Gather | Collective::Scatter => &[Direct, Binomial],
        Collective::Broadcast => &[Direct, Pipeline, Binomial],
        Collective::AllToAll => &[Direct, Bruck, Pairwise],
        Collective::Barrier => &[Dissemination],
        _ => panic!("the tests do not know {collective}"),
    }
}

/// Every collective, with each algorithm that can do it.
pub fn pairs() -> impl Iterator<Item = (Collective, Algorithm)> {
    Collective::ALL.iter().flat_map(|&collective| {
        algorithms(collective).iter().map(move |&algorithm| (collective, algorithm))
    })
}
