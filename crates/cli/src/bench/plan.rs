//! Turns the flags into the work to do, and refuses what cannot be done before anything starts.

use allfold::sim::Fabric;
use allfold::{Algorithm, Launch, Offload, Options};

use super::args::Args;
use super::bench_heap::Issue;
use super::cases::{DEFAULT_MAX_BYTES, Series};
use super::operation::Operation;
use super::plot;
use super::runner::Runner;
use crate::failure::{Result, usage};
use crate::launch::{Backend, DEFAULT_RANKS, MAX_RANKS};
use crate::machine::readable;
use crate::values::name;
use crate::{input, variable};

/// What a rank needs besides its buffers: the process, and the transport's memory.
const RANK_OVERHEAD_BYTES: u128 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// Start the ranks as processes.
    Launch,
    /// Be one rank of a job that has been started.
    Join,
    /// Start the ranks as threads.
    Threads,
    Simulate {
        ranks_per_node: usize,
    },
}

/// How each size is timed and verified.
#[derive(Clone, Copy, Default)]
pub struct Method {
    pub runner: Runner,
    pub forced: Option<Algorithm>,
    /// Whether it can do without an input buffer.
    pub only_in_place: bool,
    pub issue: Issue,
    pub fresh_input: bool,
    pub calls: Option<u64>,
    pub warmup: Option<u64>,
    pub checks: u64,
}

pub struct Plan {
    pub args: Args,
    pub series: Vec<Series>,
    pub max_bytes: u64,
    pub placement: Placement,
    pub ranks: usize,
    /// Only a simulation uses it.
    pub fabric: Fabric,
    pub options: Options,
    pub method: Method,
}

impl Plan {
    pub fn new(args: Args) -> Result<Self> {
        let backend = args.job.backend()?;
        args.memory.check_usage()?;
        let fabric = args.fabric.as_deref().filter(|_| backend == Backend::Sim);
        let fabric = fabric.map(input::fabric).transpose()?.unwrap_or_default();
        let (layout, runner) = match backend {
            Backend::Sim => (simulated(&args, &fabric)?, Runner::Simulated),
            _ if args.graph => {
                (live(&args)?, Runner::Graph { meets: !args.cases.operation.is_one_sided() })
            }
            _ => (live(&args)?, Runner::Live),
        };
        if !args.cases.operation.is_collective() {
            let operation = name(args.cases.operation);
            if layout.ranks < 2 {
                return usage(format!("{operation} needs at least two ranks"));
            }
            if args.algorithm.is_some() {
                return usage(format!("{operation} has no algorithms; leave out --algorithm"));
            }
            if args.in_place && args.cases.operation.is_one_sided() {
                return usage(format!("{operation} has no in-place form; leave out --in-place"));
            }
        }
        if args.issue.is_some() && !(args.memory.is_cuda() && args.cases.operation.is_one_sided()) {
            return usage("--issue is for put and get with --memory cuda");
        }
        if args.graph && !args.memory.is_cuda() {
            return usage("--graph is for GPUs; add --memory cuda");
        }
        if args.graph && args.issue == Some(Issue::Host) {
            return usage("a graph cannot hold blocking calls; leave out --issue host");
        }
        let forced = algorithm(&args)?;
        let sizes = sizes(&args, &layout)?;
        let series = args.cases.series(&sizes, layout.ranks)?;
        if let Some(path) = args.plot.as_ref().filter(|_| layout.rank == 0) {
            plot::check_path(path)?;
        }
        args.memory.require()?;
        Ok(Self {
            series,
            max_bytes: sizes.last().copied().unwrap_or_default(),
            placement: layout.placement,
            ranks: layout.ranks,
            fabric,
            options: options(&args, backend, forced)?,
            method: Method {
                runner,
                forced,
                only_in_place: args.in_place,
                issue: args.issue.unwrap_or_default(),
                fresh_input: args.fresh_input,
                calls: args.iters,
                warmup: args.warmup_iters,
                checks: args.check,
            },
            args,
        })
    }
}

/// The variable is read here because the simulator ignores the environment.
fn algorithm(args: &Args) -> Result<Option<Algorithm>> {
    match (args.algorithm, variable("ALLFOLD_ALGORITHM")) {
        (None, Some(text)) if !text.eq_ignore_ascii_case("auto") => {
            text.parse().map(Some).or_else(|error| usage(format!("ALLFOLD_ALGORITHM: {error}")))
        }
        (flag, _) => Ok(flag),
    }
}

fn options(args: &Args, backend: Backend, forced: Option<Algorithm>) -> Result<Options> {
    let mut options = Options::default().wide(args.wide).reproducible(args.reproducible);
    if backend != Backend::Sim {
        options = options.backend(backend.real()?);
    }
    options = forced.into_iter().fold(options, Options::algorithm);
    if forced == Some(Algorithm::InNetwork) {
        options =
            args.aggregator.iter().fold(options.offload(Offload::Required), Options::aggregator);
    }
    Ok(options)
}

/// Where the ranks are.
struct Layout {
    placement: Placement,
    ranks: usize,
    /// Those whose buffers share this machine's memory.
    local_ranks: usize,
    /// This process's own, or 0 if it starts the ranks.
    rank: usize,
}

impl Layout {
    fn local(placement: Placement, ranks: usize) -> Self {
        Self { placement, ranks, local_ranks: ranks, rank: 0 }
    }
}

fn live(args: &Args) -> Result<Layout> {
    if args.nodes.or(args.ranks_per_node).is_some() || args.fabric.is_some() {
        return usage(
            "--fabric, --nodes and --ranks-per-node describe a simulated cluster; add --backend sim",
        );
    }
    let ranks = args.job.ranks.unwrap_or(DEFAULT_RANKS);
    Ok(match args.job.surrounding()? {
        None if args.job.threads => Layout::local(Placement::Threads, ranks),
        None => Layout::local(Placement::Launch, ranks),
        Some(Launch { rank, size: ranks, local_size, .. }) => {
            let local_ranks = local_size.unwrap_or(1).clamp(1, MAX_RANKS);
            Layout { placement: Placement::Join, ranks, local_ranks, rank }
        }
    })
}

fn simulated(args: &Args, fabric: &Fabric) -> Result<Layout> {
    if args.job.threads {
        return usage("simulated ranks are not threads; leave out --threads or --backend sim");
    }
    if args.memory.is_cuda() {
        return usage("--memory cuda needs real ranks; leave out --backend sim");
    }
    let ranks_per_node = match (args.ranks_per_node, args.job.ranks, args.nodes) {
        (Some(ranks_per_node), ..) => ranks_per_node,
        (None, Some(ranks), Some(nodes)) => ranks.div_ceil(nodes),
        _ => fabric.ranks_per_node,
    };
    let nodes = args.nodes.unwrap_or(DEFAULT_RANKS);
    let ranks = args.job.ranks.unwrap_or(nodes.saturating_mul(ranks_per_node));
    if args.nodes.is_some() && ranks != nodes.saturating_mul(ranks_per_node) {
        return usage(format!("{ranks} ranks do not fill {nodes} nodes of {ranks_per_node} each"));
    }
    if ranks > MAX_RANKS {
        return usage(format!("that is {ranks} ranks; at most {MAX_RANKS} can be simulated"));
    }
    Ok(Layout::local(Placement::Simulate { ranks_per_node }, ranks))
}

fn sizes(args: &Args, layout: &Layout) -> Result<Vec<u64>> {
    if args.cases.operation == Operation::Barrier {
        return Ok(vec![0]);
    }
    let simulated = matches!(layout.placement, Placement::Simulate { .. });
    // An input and an output; then a copy of the input, and the simulator's data in flight.
    let buffers = 2 + u128::from(args.fresh_input) + u128::from(simulated);
    let buffers = if args.memory.is_cuda() { 0 } else { buffers };
    let ranks = layout.local_ranks as u128;
    let needed = |bytes: u64| ranks * (buffers * u128::from(bytes) + RANK_OVERHEAD_BYTES);
    let available = u128::from(allfold::transport::ram::available());

    let mut default_max = DEFAULT_MAX_BYTES;
    if simulated {
        // One core does the work of all the ranks.
        default_max /= layout.ranks.next_power_of_two() as u64;
    }
    // Ranks that have joined a job cannot each judge for themselves: they must agree on the sizes.
    while layout.placement != Placement::Join && default_max > 8 && needed(default_max) > available
    {
        default_max /= 2;
    }
    let sizes = args.cases.sizes(default_max)?;

    let largest = sizes.last().copied().unwrap_or_default();
    if !args.job.launched && needed(largest) > available {
        return usage(format!(
            "{ranks} ranks with buffers of {} need {} of memory, and this machine has {} available; \
             lower --maxbytes or the number of ranks",
            readable(largest.into()),
            readable(needed(largest)),
            readable(available),
        ));
    }
    Ok(sizes)
}
