//! The options of a group that change how its collectives run.

use allfold::{Algorithm, Collective, ErrorKind, Options, Result};

use crate::harness::{aggregator, options};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    /// Not wide.
    Narrow,
    Reproducible,
}

#[derive(Debug, Clone, Copy)]
pub struct Setting {
    pub algorithm: Option<Algorithm>,
    pub mode: Mode,
}

impl Setting {
    /// Every setting that some groups accept, with this algorithm forced.
    pub fn forcing(algorithm: Option<Algorithm>) -> Vec<Self> {
        let modes = [Mode::Plain, Mode::Narrow, Mode::Reproducible];
        let settings = modes.into_iter().map(|mode| Self { algorithm, mode });
        settings.filter(|setting| setting.can_be_accepted()).collect()
    }

    /// Every setting that some groups accept.
    pub fn all() -> Vec<Self> {
        let forced = Algorithm::ALL.iter().copied().map(Some);
        [None].into_iter().chain(forced).flat_map(Self::forcing).collect()
    }

    fn can_be_accepted(self) -> bool {
        use Algorithm::*;
        let leaves_the_tree = matches!(
            self.algorithm,
            Some(Ring | Pipeline | Tree | Circulant | TwoLevel | InNetwork)
        );
        !(self.mode == Mode::Reproducible && leaves_the_tree)
    }

    /// What making a group gave, unless its algorithm follows the tree only for other rank counts.
    pub fn unless_refused<T>(self, ranks: usize, made: Result<T>) -> Option<T> {
        use Algorithm::*;
        let folds = matches!(self.algorithm, Some(RecursiveDoubling | HalvingDoubling));
        let may_be_refused = folds && self.mode == Mode::Reproducible && !ranks.is_power_of_two();
        match made {
            Err(error) if may_be_refused && error.kind() == ErrorKind::InvalidArgument => None,
            made => Some(made.unwrap()),
        }
    }

    pub fn options(self) -> Options {
        let options = match self.mode {
            Mode::Plain => options(),
            Mode::Narrow => options().wide(false),
            Mode::Reproducible => options().reproducible(true),
        };
        let aggregator = (self.algorithm == Some(Algorithm::InNetwork)).then(aggregator);
        let options = aggregator.into_iter().fold(options, Options::aggregator);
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
            InNetwork,
        ],
        Collective::Reduce | Collective::Broadcast => {
            &[Direct, Ring, Pipeline, Tree, Binomial, TwoLevel, InNetwork]
        }
        Collective::ReduceScatter => {
            &[Direct, SharedWindow, Ring, Binomial, HalvingDoubling, Circulant, TwoLevel, InNetwork]
        }
        Collective::AllGather => {
            &[Direct, SharedWindow, Ring, HalvingDoubling, Circulant, TwoLevel]
        }
        Collective::Gather | Collective::Scatter => &[Direct, Binomial],
        Collective::AllToAll => &[Direct, Bruck, Pairwise],
        Collective::Barrier => &[Direct, Tree, TwoLevel, Dissemination, InNetwork],
        _ => panic!("the tests do not know {collective}"),
    }
}

/// Every collective, with each algorithm that can do it.
pub fn pairs() -> impl Iterator<Item = (Collective, Algorithm)> {
    Collective::ALL.iter().flat_map(|&collective| {
        algorithms(collective).iter().map(move |&algorithm| (collective, algorithm))
    })
}
