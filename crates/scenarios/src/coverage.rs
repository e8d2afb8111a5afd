//! Counts the branches that runs took, to show that the rare ones are taken too.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use allfold::{Algorithm, ErrorKind};

use crate::run::Run;
use crate::scenario::{Action, Cause, Moment};
use crate::verdict::Exemption;

const ERROR_KINDS: [ErrorKind; 4] =
    [ErrorKind::PeerLost, ErrorKind::Deadline, ErrorKind::Mismatch, ErrorKind::Aborted];
const FIRED: &str = "fault: any";
const MID_CALL: &str = "fault: in mid-call";
const HEALED: &str = "fault: healed in time";
const SEVERAL: &str = "fault: several in one run";
const IN_RECOVERY: &str = "fault: during recovery";
const AGAIN: &str = "shrink: of a successor";
const RETRIED: &str = "shrink: went on at a second try";
const FLOATS: &str = "step: floats";
const FROM_ANY: &str = "step: messages from any rank";
const HEAP: &str = "step: heap";
const SPLIT: &str = "step: split";
const WENT_ON: &str = "shrink: went on";
const LEFT_OUT: &str = "shrink: refused";
const LARGE: &str = "job: over 16 ranks";
const THREADS: &str = "job: with blocking calls and progress threads";
const ROUTED: &str = "job: routed, with shared memory beside a network";

/// How many runs took each branch.
#[derive(Debug, Clone)]
pub struct Coverage {
    branches: BTreeMap<String, u64>,
    /// How many runs needed each.
    exemptions: BTreeMap<Exemption, u64>,
}

impl Default for Coverage {
    fn default() -> Self {
        let branches = [FIRED, MID_CALL, HEALED, SEVERAL, IN_RECOVERY, LARGE, ROUTED, THREADS]
            .into_iter()
            .chain([WENT_ON, LEFT_OUT, AGAIN, RETRIED, FLOATS, FROM_ANY, HEAP, SPLIT])
            .map(String::from)
            .chain(Cause::NAMES.map(cause))
            .chain(Algorithm::ALL.iter().map(algorithm))
            .chain(ERROR_KINDS.map(error));
        let exemptions = Exemption::ALL.iter().map(|&exemption| (exemption, 0)).collect();
        Self { branches: branches.map(|branch| (branch, 0)).collect(), exemptions }
    }
}

fn those<const N: usize>(branches: [(bool, &str); N]) -> impl Iterator<Item = String> {
    branches.into_iter().filter(|(is_taken, _)| *is_taken).map(|(_, branch)| branch.to_owned())
}

fn cause(name: &str) -> String {
    format!("fault: {name}")
}

fn algorithm(algorithm: &Algorithm) -> String {
    format!("algorithm: {algorithm}")
}

fn error(kind: ErrorKind) -> String {
    format!("error: {kind:?}")
}

impl Coverage {
    /// Counts the branches of `run`.
    pub fn add(&mut self, run: &Run) {
        let algorithms = run.histories.iter().flat_map(|history| &history.algorithms);
        let ran = |wanted: &&Algorithm| algorithms.clone().any(|it| it == *wanted);
        let mut taken: BTreeSet<_> = Algorithm::ALL.iter().filter(ran).map(algorithm).collect();
        for history in &run.histories {
            taken.extend(history.errors().map(|(_, it)| error(it.kind())));
            let mut has_failed = false;
            for shrink in history.shrinks.iter().filter(|shrink| shrink.ended.is_some()) {
                let went_on = shrink.successor().is_some();
                let again = shrink.generation > 0;
                taken.extend(those([(went_on, WENT_ON), (!went_on, LEFT_OUT), (again, AGAIN)]));
                taken.extend(those([(went_on && has_failed, RETRIED)]));
                has_failed = !went_on;
            }
        }
        for step in &run.scenario.steps {
            taken.extend(those([match step.action {
                Action::Collective(spec) => (spec.is_float, FLOATS),
                Action::Messages(spec) => (spec.is_from_any, FROM_ANY),
                Action::Heap { .. } => (true, HEAP),
                Action::Split => (true, SPLIT),
            }]));
        }
        taken.extend((run.scenario.ranks > 16).then(|| LARGE.to_owned()));
        taken.extend(run.scenario.has_threads.then(|| THREADS.to_owned()));
        let is_routed = (2..run.scenario.ranks).contains(&run.scenario.ranks_per_node);
        taken.extend(is_routed.then(|| ROUTED.to_owned()));
        taken.extend(those([(run.fault_times.iter().flatten().count() > 1, SEVERAL)]));
        for (plan, began) in run.scenario.faults.iter().zip(&run.fault_times) {
            let history = &run.histories[plan.rank];
            let has_fired = match plan.cause {
                Cause::Disagreement(_) => true,
                Cause::RefuseMemory => history.was_refused_memory,
                _ => began.is_some(),
            };
            let is_mid_call = began.is_some_and(|time| {
                let mut begun = history.entries.iter().filter(|entry| entry.began <= time);
                plan.depth > 0 && begun.any(|it| it.ended.as_ref().is_none_or(|end| end.0 >= time))
            });
            let has_healed = plan.duration.is_some() && run.scenario.is_harmless(plan);
            let is_in_recovery = matches!(plan.moment, Moment::Shrink(_));
            if has_fired {
                taken.insert(cause(plan.cause.name()));
                taken.extend(those([
                    (true, FIRED),
                    (is_mid_call, MID_CALL),
                    (has_healed, HEALED),
                    (is_in_recovery, IN_RECOVERY),
                ]));
            }
        }
        taken.into_iter().for_each(|branch| *self.branches.entry(branch).or_default() += 1);
        run.verdict.exemptions.iter().for_each(|&it| *self.exemptions.entry(it).or_default() += 1);
    }

    /// The branches that no run has taken.
    pub fn missed(&self) -> Vec<&str> {
        self.branches
            .iter()
            .filter(|(_, runs)| **runs == 0)
            .map(|(branch, _)| branch.as_str())
            .collect()
    }

    /// The share of the faults that began while their rank was in a call.
    pub fn mid_call_share(&self) -> f64 {
        self.branches[MID_CALL] as f64 / self.branches[FIRED].max(1) as f64
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.branches.iter().try_for_each(|(branch, runs)| writeln!(f, "{runs:>9}  {branch}"))?;
        let mut exemptions = self.exemptions.iter();
        exemptions.try_for_each(|(it, runs)| writeln!(f, "{runs:>9}  exemption: {}", it.name()))
    }
}
