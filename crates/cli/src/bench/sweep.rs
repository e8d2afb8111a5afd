//! One rank's run of the plan: how a size is timed, and how it is verified.

use std::time::Duration;

use allfold::{Algorithm, Communicator, Op};

use super::bench_heap::BenchHeap;
use super::buffers::Buffers;
use super::cases::Series;
use super::operation::Operation;
use super::plan::{Method, Plan};
use super::rank_call::{RankCall, Segment, Shape};
use super::report::{Measurement, Report};
use super::runner::Runner;
use crate::failure::{Failure, Result};
use crate::memory::{Allocator, Storage};
use crate::pattern::Pattern;
use crate::types::with_type;

const SECONDS_PER_REPEAT: f64 = 0.05;
const DEFAULT_WARMUP_CALLS: u64 = 5;

/// Only rank 0 fails over wrong elements, so that they are reported once.
pub async fn run(comm: &Communicator, plan: &Plan, local_rank: usize) -> Result {
    let Plan { args, method, .. } = plan;
    let allocator = args.memory.open(comm, local_rank)?;
    let mut report = (comm.rank() == 0).then(|| Report::begin(plan, comm));
    'sweep: for series in plan.series.iter().filter(|series| !series.counts.is_empty()) {
        let mut bench = Bench::new(comm, &allocator, *method, series).await?;
        for case in series.cases() {
            let mut row = Vec::new();
            for &in_place in series.operation.in_place_values(args.json.then_some(args.in_place)) {
                row.push(bench.measure(&RankCall::new(series, comm, case.count, in_place)).await?);
            }
            let unwanted = report.as_mut().is_some_and(|report| !report.add(case, &row));
            if method.runner.combine(comm, unwanted.into(), Op::Max).await? != 0 {
                break 'sweep;
            }
        }
        bench.close().await?;
    }
    report.map_or(Ok(()), Report::finish)
}

/// One rank's buffers and patterns for a series.
pub struct Bench<'a> {
    comm: &'a Communicator,
    allocator: &'a Allocator,
    operation: Operation,
    method: Method,
    buffers: Buffers,
    /// What `--fresh-input` copies from. A whole buffer, so that it weighs on the cache like one.
    pristine: Option<Storage>,
    /// What the rank's source follows, and what its results must.
    mine: Pattern,
    expected: Pattern,
    poison: Pattern,
    /// The algorithm of the last timed call.
    algorithm: Option<Algorithm>,
}

impl<'a> Bench<'a> {
    pub async fn new(
        comm: &'a Communicator,
        allocator: &'a Allocator,
        method: Method,
        series: &Series,
    ) -> Result<Self> {
        let largest = series.counts.iter().copied().max().unwrap_or(0);
        let bytes = largest * series.element.bytes();
        let input = if method.only_in_place { 0 } else { largest };
        let capacity = Shape { input, output: largest };
        let mut buffers = Buffers::new(comm, allocator, series.element, capacity)?;
        if series.operation.is_one_sided() {
            let heap = method.runner.open_heap(comm, allocator, bytes).await?;
            buffers.bench_heap = Some(BenchHeap::new(heap, comm, bytes, method.issue)?);
        }
        let beside = if allocator.gpu().is_some() { allocator } else { &Allocator::Host };
        let pristine = method.fresh_input.then(|| beside.allocate(comm, bytes)).transpose()?;
        let (rank, ranks) = (comm.rank(), comm.size());
        let (mine, expected) = with_type!(series.element, T => match series.reduction {
            Some(it) => (Pattern::of_rank::<T>(it, rank, ranks), Pattern::reduced::<T>(it, ranks)),
            None => (Pattern::varied::<T>(), Pattern::varied::<T>()),
        });
        Ok(Self {
            comm,
            allocator,
            operation: series.operation,
            method,
            buffers,
            pristine,
            mine,
            poison: expected.inverted(),
            expected,
            algorithm: None,
        })
    }

    pub async fn close(self) -> Result {
        let Some(bench_heap) = self.buffers.bench_heap else { return Ok(()) };
        self.method.runner.close_heap(bench_heap.heap).await
    }

    pub async fn measure(&mut self, rank_call: &RankCall) -> Result<Measurement> {
        self.prepare(rank_call, 0)?;
        if let Some(pristine) = &mut self.pristine {
            let copy = pristine.region(self.buffers.element, 0..rank_call.source.elements.len());
            copy.copy_from(self.buffers.source(rank_call))?;
        }
        let trips = if self.operation == Operation::PingPong { 2.0 } else { 1.0 };
        let seconds = self.time(rank_call).await? / trips;
        // The library falls back where it must, but these times would then pass for the wrong ones.
        if let (Some(forced), Some(ran)) = (self.method.forced, self.algorithm)
            && forced != ran
            && (rank_call.shape.count() > 0 || self.operation == Operation::Barrier)
            && self.comm.size() > 1
        {
            return Err(Failure::Run(format!(
                "{forced} does not suit this operation, memory or group, so {ran} ran instead"
            )));
        }
        let wrong = match self.method.checks {
            0 => None,
            _ => Some(self.verify(rank_call).await?),
        };
        Ok(Measurement { in_place: rank_call.in_place, seconds, wrong, algorithm: self.algorithm })
    }

    /// Makes one call with new values, and counts this rank's wrong elements.
    pub async fn check(&mut self, rank_call: &RankCall, shift: usize) -> Result<u64> {
        self.prepare(rank_call, shift)?;
        self.untimed(rank_call, 1).await?;
        self.count_wrong(rank_call, shift)
    }

    /// The target of one-sided calls cannot tell when they begin and end, hence the barriers.
    async fn untimed(&mut self, rank_call: &RankCall, calls: u64) -> Result {
        self.allocator.sync_ranks(self.comm)?;
        self.barrier_if_one_sided().await?;
        self.method.runner.time(self.comm, rank_call, &mut self.buffers, calls).await?;
        self.barrier_if_one_sided().await
    }

    async fn barrier_if_one_sided(&self) -> Result {
        let Self { comm, method, operation, .. } = self;
        if operation.is_one_sided() { method.runner.barrier(comm).await } else { Ok(()) }
    }

    /// Poisons the results, and writes the input from `shift` positions further on in its pattern.
    fn prepare(&mut self, rank_call: &RankCall, shift: usize) -> Result {
        self.poison_results(rank_call, shift)?;
        self.buffers.source(rank_call).fill(&self.mine, rank_call.source.position + shift)
    }

    fn poison_results(&mut self, rank_call: &RankCall, shift: usize) -> Result {
        rank_call.results.iter().try_for_each(|Segment { elements, position }| {
            self.buffers.output(elements).fill(&self.poison, position + shift)
        })
    }

    fn restore_input(&mut self, rank_call: &RankCall) -> Result {
        let Some(pristine) = &mut self.pristine else { return Ok(()) };
        let copy = pristine.region(self.buffers.element, 0..rank_call.source.elements.len());
        self.buffers.source(rank_call).copy_from(copy)
    }

    async fn time(&mut self, rank_call: &RankCall) -> Result<f64> {
        // Virtual time has no noise: a few calls only thin out the skew that a barrier leaves.
        let few = ((256 << 10) / rank_call.shape.count().max(1)).clamp(1, 8) as u64;
        let is_simulated = self.method.runner == Runner::Simulated;
        let default_warmup = match self.method.calls {
            Some(_) => DEFAULT_WARMUP_CALLS,
            None => is_simulated.into(),
        };
        self.untimed(rank_call, self.method.warmup.unwrap_or(default_warmup)).await?;
        if let Some(calls) = self.method.calls.or(is_simulated.then_some(few)) {
            return self.seconds_per_call(rank_call, calls).await;
        }

        // All ranks see the same estimates, so they agree on the number of calls.
        self.seconds_per_call(rank_call, 1).await?;
        let mut calls = 1;
        let estimate = loop {
            calls *= 2;
            let estimate = self.seconds_per_call(rank_call, calls).await?;
            if estimate * calls as f64 >= SECONDS_PER_REPEAT / 5.0 {
                break estimate;
            }
        };
        let calls = ((SECONDS_PER_REPEAT / estimate) as u64).max(1);
        if !rank_call.in_place {
            self.poison_results(rank_call, 0)?;
        }
        let mut repeats = [0.0; 3];
        for repeat in &mut repeats {
            *repeat = self.seconds_per_call(rank_call, calls).await?;
        }
        repeats.sort_by(f64::total_cmp);
        Ok(repeats[1])
    }

    /// The slowest rank's mean.
    async fn seconds_per_call(&mut self, rank_call: &RankCall, calls: u64) -> Result<f64> {
        let (runner, mut elapsed) = (self.method.runner, Duration::ZERO);
        if self.method.fresh_input {
            for _ in 0..calls {
                self.restore_input(rank_call)?;
                runner.barrier(self.comm).await?;
                elapsed += runner.time(self.comm, rank_call, &mut self.buffers, 1).await?;
                self.barrier_if_one_sided().await?;
            }
        } else {
            runner.barrier(self.comm).await?;
            elapsed = runner.time(self.comm, rank_call, &mut self.buffers, calls).await?;
        }
        // A replay leaves no algorithm on record.
        let is_recorded = self.operation.is_collective() && !matches!(runner, Runner::Graph { .. });
        self.algorithm = self.comm.last_algorithm().filter(|_| is_recorded);
        let slowest_ns = runner.combine(self.comm, elapsed.as_nanos() as u64, Op::Max).await?;
        Ok(slowest_ns as f64 / 1e9 / calls as f64)
    }

    /// The wrong elements in each rank's worst result, summed over the ranks.
    async fn verify(&mut self, rank_call: &RankCall) -> Result<u64> {
        // In place, each timed call fed on the one before, so only out of place can they be judged.
        let mut worst = if rank_call.in_place { 0 } else { self.count_wrong(rank_call, 0)? };
        // New values each time: with the same ones, stale data would pass for the right answer.
        for shift in (1..=self.method.checks).map(|check| check as usize) {
            worst = worst.max(self.check(rank_call, shift).await?);
        }
        self.method.runner.combine(self.comm, worst, Op::Sum).await
    }

    fn count_wrong(&mut self, rank_call: &RankCall, shift: usize) -> Result<u64> {
        let wrong_in = |Segment { elements, position }: &Segment| {
            self.buffers.output(elements).count_wrong(&self.expected, position + shift)
        };
        rank_call.results.iter().map(wrong_in).sum()
    }
}
