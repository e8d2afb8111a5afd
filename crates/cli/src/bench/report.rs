//! What rank 0 prints: the table of nccl-tests, or JSON.

use allfold::{Algorithm, Communicator};

use super::Args;
use super::bench_heap::Issue;
use super::cases::Case;
use super::plan::{Placement, Plan};
use super::plot::{Plot, Point};
use crate::failure::{Failure, Result, print};
use crate::values::name;

pub struct Measurement {
    pub in_place: bool,
    pub seconds: f64,
    /// Elements, summed over the ranks, unless checking is off.
    pub wrong: Option<u64>,
    pub algorithm: Option<Algorithm>,
}

const COLUMNS: &str = "\
#
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
";

pub struct Report<'a> {
    args: &'a Args,
    comm: &'a Communicator,
    /// Whether standard output still has a reader, or why it cannot be written.
    reading: Result<bool>,
    wrong: u64,
    bus_bandwidths: Vec<f64>,
    plot: Plot,
}

impl<'a> Report<'a> {
    pub fn begin(plan: &'a Plan, comm: &'a Communicator) -> Self {
        let (args, ranks, backend) = (&plan.args, comm.size(), comm.backend());
        let plural = if ranks == 1 { "" } else { "s" };
        let mut title =
            format!("{}, {ranks} rank{plural}, back end {backend}", name(args.cases.operation));
        if let Placement::Simulate { ranks_per_node } = plan.placement {
            title += &format!(" (virtual time, {ranks_per_node} per node)");
        }
        title += &format!(", {} memory", name(args.memory.kind));
        let modes = [
            (plan.placement == Placement::Threads, ", threads"),
            (args.memory.own_kernels, ", own kernels"),
            (plan.method.issue == Issue::Host, ", issued from the host"),
            (plan.method.issue == Issue::Batch, ", in batches"),
            (args.graph, ", in a graph"),
            (plan.method.fresh_input, ", fresh input"),
            (!args.wide, ", not wide"),
            (args.reproducible, ", reproducible"),
        ];
        title.extend(modes.iter().filter(|(on, _)| *on).map(|(_, words)| *words));
        let reading = match args.json {
            true => Ok(true),
            false => print(&format!("# allfold {}: {title}\n{COLUMNS}", env!("CARGO_PKG_VERSION"))),
        };
        Self { args, comm, reading, wrong: 0, bus_bandwidths: Vec::new(), plot: Plot::new(title) }
    }

    /// Adds the times out of place and in place. Tells whether more rows are wanted.
    pub fn add(&mut self, case: Case, row: &[Measurement]) -> bool {
        for &Measurement { in_place, seconds, wrong, .. } in row {
            let (_, busbw) = case.bandwidths(seconds, self.comm.size());
            self.wrong += wrong.unwrap_or(0);
            self.bus_bandwidths.push(busbw);
            let mode = if in_place { "in place" } else { "out of place" };
            let point = Point { bytes: case.bytes(), time_us: seconds * 1e6, busbw };
            self.plot.add(format!("{}, {mode}", case.series.label()), point);
        }
        let text =
            if self.args.json { self.json(case, &row[0]) } else { self.table_row(case, row) };
        self.print(&text);
        self.reading.as_ref().is_ok_and(|&reading| reading || self.args.plot.is_some())
    }

    pub fn finish(mut self) -> Result {
        if !self.args.json {
            let verdict = if self.wrong == 0 { "OK" } else { "FAILED" };
            let mean = self.bus_bandwidths.iter().sum::<f64>() / self.bus_bandwidths.len() as f64;
            self.print(&format!(
                "# Out of bounds values : {} {verdict}\n# Avg bus bandwidth    : {mean:.4}\n#\n",
                self.wrong
            ));
        }
        let drawn = self.args.plot.as_ref().map_or(Ok(()), |path| self.plot.save(path));
        match self.wrong {
            0 => self.reading.and(drawn),
            wrong => Err(Failure::Run(format!("{wrong} elements of the results were wrong"))),
        }
    }

    fn print(&mut self, text: &str) {
        if let Ok(true) = self.reading {
            self.reading = print(text);
        }
    }

    fn table_row(&self, case: Case, row: &[Measurement]) -> String {
        let mut line = format!("{:12}  {:12}  {}", case.bytes(), case.count, case.columns());
        for measurement in row {
            let (algbw, busbw) = case.bandwidths(measurement.seconds, self.comm.size());
            let time_us = measurement.seconds * 1e6;
            let decimals = [10.0, 100.0, 10_000.0].iter().filter(|&&limit| time_us < limit).count();
            let wrong = measurement.wrong.map_or("N/A".into(), |wrong| wrong.to_string());
            line += &format!("  {time_us:7.decimals$}  {algbw:6.2}  {busbw:6.2}  {wrong:>5}");
        }
        line + "\n"
    }

    fn json(&self, case: Case, measurement: &Measurement) -> String {
        let (algbw, busbw) = case.bandwidths(measurement.seconds, self.comm.size());
        case.json(&[
            ("ranks", self.comm.size().into()),
            ("nodes", self.comm.nodes().into()),
            ("backend", self.comm.backend().into()),
            ("algorithm", measurement.algorithm.map(|algorithm| algorithm.to_string()).into()),
            ("time_us", (measurement.seconds * 1e6).into()),
            ("algbw", algbw.into()),
            ("busbw", busbw.into()),
            ("wrong", measurement.wrong.into()),
        ])
    }
}
