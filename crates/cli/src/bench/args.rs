//! The flags of `bench`. The short ones and their long names are those of nccl-tests.

use std::path::PathBuf;

use allfold::Algorithm;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ValueEnum, value_parser};

use super::operation::Operation;
use super::sizes::parse_bytes;
use super::types::{Reduction, Type};
use super::window::Issue;
use crate::failure::{self, Failure};
use crate::launch::parse_ranks;
use crate::memory::MemoryArgs;
use crate::variable;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
pub struct Args {
    #[arg(value_name = "OP")]
    pub operation: Operation,

    /// Smallest size, in bytes or with a K, M or G suffix [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = parse_bytes)]
    pub minbytes: Option<u64>,
    /// Largest size [default: 128M, or less if memory is short or the ranks are simulated]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parse_bytes)]
    pub maxbytes: Option<u64>,
    /// Multiply the size by this at each step
    #[arg(short = 'f', long, value_name = "N", default_value_t = 4, value_parser = at_least(2))]
    pub stepfactor: u64,
    /// Add this to the size at each step instead
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = parse_bytes)]
    #[arg(conflicts_with = "stepfactor")]
    pub stepbytes: Option<u64>,

    /// Timed calls per size [default: the median of three runs of 50 ms each]
    #[arg(short = 'n', long, value_name = "N", value_parser = at_least(1))]
    pub iters: Option<u64>,
    /// Untimed calls before them [default: 5 with -n]
    #[arg(short = 'w', long = "warmup_iters", alias = "warmup-iters", value_name = "N")]
    pub warmup_iters: Option<u64>,
    /// Verified calls per size, each with new values; 0 verifies nothing
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    pub check: u64,

    /// Element type
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float")]
    #[arg(value_parser = one_or_all::<Type>())]
    pub datatype: Choice<Type>,
    /// Operator, for operations that reduce; `all` leaves out the bitwise ones
    #[arg(short = 'o', long, value_name = "OPERATOR", default_value = "sum")]
    #[arg(value_parser = one_or_all::<Reduction>())]
    pub op: Choice<Reduction>,
    /// The root rank, or `all`, for operations that have one
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0", value_parser = parse_root)]
    pub root: Choice<usize>,

    /// Start N local ranks [default: join the launcher's job, or else start two]
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    pub ranks: Option<usize>,
    /// Make the ranks threads of this process
    #[arg(long)]
    pub threads: bool,
    /// What carries the data; a named back end never falls back [default: ALLFOLD_BACKEND, or auto]
    #[arg(long)]
    pub backend: Option<Backend>,
    /// Force one algorithm [default: ALLFOLD_ALGORITHM, or chosen by size]
    #[arg(long, value_name = "NAME", value_parser = algorithms())]
    pub algorithm: Option<Algorithm>,
    /// The aggregator for in-network [default: ALLFOLD_AGGREGATOR]
    #[arg(long, value_name = "HOST:PORT", hide = true)]
    pub aggregator: Option<String>,

    /// Keep the partial sums of half and bfloat16 in float, and round once
    #[arg(long)]
    pub wide: bool,
    /// Reduce in one fixed order, for the same bits on every back end and at every size
    #[arg(long)]
    pub reproducible: bool,
    #[command(flatten)]
    pub memory: MemoryArgs,
    /// How put and get are made on GPU memory [default: stream]
    #[arg(long)]
    pub issue: Option<Issue>,
    /// Rewrite the input and meet before each call; time only the call
    #[arg(long)]
    pub fresh_input: bool,
    /// With --json, time the call in place instead of out of place
    #[arg(long, requires = "json")]
    pub in_place: bool,

    /// Nodes of the simulated cluster [default: one per rank]
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    pub nodes: Option<usize>,
    /// Ranks on each simulated node
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    pub ranks_per_node: Option<usize>,

    /// Draw time and bandwidth against size
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    /// Print one JSON object per size, and nothing else; time only out of place
    #[arg(long)]
    pub json: bool,

    /// Marks the ranks that `bench` starts itself.
    #[arg(long, hide = true)]
    pub launched: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    /// Shared memory within a host, the network between hosts
    Auto,
    /// Shared memory
    Shm,
    /// TCP, even within a host
    Tcp,
    /// InfiniBand or RoCE
    Verbs,
    /// UCX
    Ucx,
    /// The simulator; times are virtual
    Sim,
}

impl Backend {
    /// The flag's value, or else that of the variable.
    pub fn chosen(flag: Option<Self>) -> failure::Result<Self> {
        match (flag, variable("ALLFOLD_BACKEND")) {
            (Some(backend), _) => Ok(backend),
            (None, None) => Ok(Self::Auto),
            (None, Some(text)) => Self::from_str(&text, true).map_err(|_| {
                let names: Vec<_> = Self::value_variants().iter().copied().map(name).collect();
                let names = names.join(", ");
                Failure::Usage(format!("ALLFOLD_BACKEND is {text:?}; expected one of {names}"))
            }),
        }
    }

    /// The library's back end of this name, if this build has it.
    pub fn real(self) -> allfold::Result<allfold::Backend> {
        name(self).parse()
    }
}

#[derive(Clone, Copy)]
pub enum Choice<T> {
    One(T),
    All,
}

impl<T: Copy> Choice<T> {
    pub fn among(self, all: &[T]) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::All => all.to_vec(),
        }
    }
}

/// A value as it is spelled on the command line.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn at_least(least: u64) -> impl TypedValueParser<Value = u64> {
    value_parser!(u64).try_map(move |number| {
        if number >= least { Ok(number) } else { Err(format!("expected at least {least}")) }
    })
}

fn one_or_all<T: ValueEnum + Send + Sync + 'static>() -> impl TypedValueParser<Value = Choice<T>> {
    let names = T::value_variants().iter().filter_map(T::to_possible_value).chain(["all".into()]);
    PossibleValuesParser::new(names)
        .map(|name| T::from_str(&name, false).map_or(Choice::All, Choice::One))
}

fn algorithms() -> impl TypedValueParser<Value = Algorithm> {
    PossibleValuesParser::new(Algorithm::ALL.iter().map(Algorithm::to_string))
        .try_map(|name| name.parse::<Algorithm>().map_err(|error| error.to_string()))
}

fn parse_root(text: &str) -> Result<Choice<usize>, &'static str> {
    match text {
        "all" => Ok(Choice::All),
        _ => text.parse().map(Choice::One).map_err(|_| "expected a rank or `all`"),
    }
}
