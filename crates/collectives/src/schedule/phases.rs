//! Groups actions into the *phases* of a device-driven call.
//!
//! A kernel pays for each wait and each signal, so a phase does all its waiting first and all its
//! signalling last. An action joins a phase only where that cannot make ranks wait for each other.

use std::ops::Range;

use allfold_transport_core::GUARANTEED_FRAMES;
use rustc_hash::FxHashMap;

use super::{Arg, Batch};

/// The peers among some arguments.
pub(crate) fn peers_among(args: &[Arg]) -> impl Iterator<Item = usize> + Clone {
    args.iter().filter_map(|arg| match *arg {
        Arg::Peer { channel } => Some(channel as usize),
        _ => None,
    })
}

/// Some actions in a row.
#[derive(Debug, Default)]
pub(crate) struct Phase {
    pub actions: Range<usize>,
    pub receives: Vec<usize>,
    pub sends: Vec<usize>,
    /// Those of `receives` that need the slot back for a later message of the same batch.
    pub returns: Vec<usize>,
}

/// The phases of `batch`, whose channels are ranks and start with all their credits.
pub(crate) fn phases(batch: &Batch) -> Vec<Phase> {
    let messages = || batch.actions.iter().enumerate().filter(|(_, action)| action.at == 0);
    let (mut to_receive, mut sent) = <(FxHashMap<_, usize>, FxHashMap<_, usize>)>::default();
    for peer in messages().flat_map(|(_, action)| peers_among(batch.args(action).0)) {
        *to_receive.entry(peer).or_default() += 1;
    }

    let mut phases = vec![Phase::default()];
    for (at, action) in messages() {
        let (sources, destinations) = batch.args(action);
        let (receives, sends) = (peers_among(sources), peers_among(destinations));
        let last = phases.last_mut().expect("there is always one");
        let waits = receives.clone().next().is_some()
            || sends.clone().any(|to| sent.get(&to).is_some_and(|&it| it >= GUARANTEED_FRAMES));
        let is_awaited = !last.sends.is_empty() || !last.returns.is_empty();
        if waits && is_awaited
            || receives.clone().any(|from| last.receives.contains(&from))
            || sends.clone().any(|to| last.sends.contains(&to))
        {
            last.actions.end = at;
            phases.push(Phase { actions: at..at, ..Phase::default() });
        }
        let phase = phases.last_mut().expect("there is always one");
        for from in receives {
            let left = to_receive.entry(from).or_default();
            phase.returns.extend((*left > GUARANTEED_FRAMES).then_some(from));
            *left -= 1;
            phase.receives.push(from);
        }
        for to in sends {
            *sent.entry(to).or_default() += 1;
            phase.sends.push(to);
        }
    }
    phases.last_mut().expect("there is always one").actions.end = batch.actions.len();
    phases
}
