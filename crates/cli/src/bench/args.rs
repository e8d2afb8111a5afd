//! The flags of `bench`. The short ones and their long names are those of nccl-tests.

use std::path::PathBuf;

use allfold::Algorithm;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::bench_heap::Issue;
use super::cases::Cases;
use crate::launch::{JobArgs, parse_ranks};
use crate::memory::MemoryArgs;
use crate::values::at_least;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    pub cases: Cases,

    /// Timed calls per size [default: the median of three runs of 50 ms each]
    #[arg(short = 'n', long, value_name = "N", value_parser = at_least(1))]
    pub iters: Option<u64>,
    /// Untimed calls before them [default: 5 with -n]
    #[arg(short = 'w', long = "warmup_iters", alias = "warmup-iters", value_name = "N")]
    pub warmup_iters: Option<u64>,
    /// Verified calls per size, each with new values; 0 verifies nothing
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    pub check: u64,

    #[command(flatten)]
    pub job: JobArgs,
    /// Force one algorithm [default: ALLFOLD_ALGORITHM, or chosen by size]
    #[arg(long, value_name = "NAME", value_parser = algorithms())]
    pub algorithm: Option<Algorithm>,
    /// The aggregator for in-network [default: ALLFOLD_AGGREGATOR]
    #[arg(long, value_name = "HOST:PORT", hide = true)]
    pub aggregator: Option<String>,

    /// With `false`, round partial results of floats at each hop, and send the fewest bytes
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true)]
    pub wide: bool,
    /// Reduce in one fixed order, for the same bits on every back end and at every size
    #[arg(long)]
    pub reproducible: bool,
    #[command(flatten)]
    pub memory: MemoryArgs,
    /// How put and get are made on GPU memory [default: stream]
    #[arg(long)]
    pub issue: Option<Issue>,
    /// Capture the timed calls in a CUDA graph, and time its replay
    #[arg(long)]
    pub graph: bool,
    /// Rewrite the input and meet before each call; time only the call
    #[arg(long)]
    pub fresh_input: bool,
    /// With --json, time the call in place instead of out of place
    #[arg(long, requires = "json")]
    pub in_place: bool,

    /// The simulated cluster: a preset, or a fabric file
    #[arg(long, value_name = "NAME|FILE")]
    pub fabric: Option<PathBuf>,
    /// Nodes of the simulated cluster [default: one per rank]
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    pub nodes: Option<usize>,
    /// Ranks on each simulated node [default: as in the fabric]
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    pub ranks_per_node: Option<usize>,

    /// Draw time and bandwidth against size
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    /// Print one JSON object per size, and nothing else; time only out of place
    #[arg(long)]
    pub json: bool,
}

fn algorithms() -> impl TypedValueParser<Value = Algorithm> {
    PossibleValuesParser::new(Algorithm::ALL.iter().map(Algorithm::to_string))
        .try_map(|name| name.parse::<Algorithm>().map_err(|error| error.to_string()))
}
