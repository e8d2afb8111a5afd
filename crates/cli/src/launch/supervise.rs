//! Waits for the ranks, and ends the rest when a policy says so or the launcher is interrupted.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use signal_hook::consts::{SIGCHLD, SIGINT, SIGSTOP, SIGTERM, SIGTSTP};
use signal_hook::low_level::raise;

use super::ranks::{Exit, Ranks};
use crate::failure::Result;

/// How long a rank has to clean up after SIGINT or SIGTERM.
const GRACE_TO_EXIT: Duration = Duration::from_secs(3);

pub struct Signals {
    caught: Receiver<i32>,
    released: Arc<AtomicBool>,
}

impl Signals {
    /// Gives the signals their usual effect again.
    pub fn release(&self) {
        self.released.store(true, Ordering::SeqCst);
    }

    /// Sleeps until the next signal, or gives `None` at the deadline.
    fn next(&self, deadline: Option<Instant>) -> Option<i32> {
        let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
        self.caught.recv_timeout(left.unwrap_or(Duration::MAX)).ok()
    }
}

pub fn catch_signals() -> io::Result<Signals> {
    let released = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGTSTP] {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&released))?;
    }
    let mut signals = signal_hook::iterator::Signals::new([SIGCHLD, SIGINT, SIGTERM, SIGTSTP])?;
    let (sender, caught) = mpsc::channel();
    std::thread::Builder::new()
        .name("signals".into())
        .spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)))?;
    Ok(Signals { caught, released })
}

/// What the launcher makes of its ranks' exits. It hears of none once the ranks are being ended.
pub trait Policy {
    /// Takes one or more ranks that were found to have ended together.
    fn handle_exits(&mut self, exits: Vec<Exit>, ranks: &mut Ranks);
    fn deadline(&self) -> Option<Instant>;
    fn handle_deadline(&mut self, ranks: &mut Ranks) -> Next;
    /// `interrupt` is the signal that the launcher got, if any.
    fn outcome(self, interrupt: Option<i32>) -> Result;
}

pub enum Next {
    Wait,
    EndTheRest,
}

pub fn until_all_end(mut ranks: Ranks, mut policy: impl Policy, signals: &Signals) -> Result {
    let mut interrupt = None;
    // Set once the ranks have been asked to end.
    let mut kill_at = None;
    let ask_to_end = |ranks: &Ranks, signal| {
        ranks.signal(signal);
        // A stopped rank takes no signal until it runs.
        ranks.signal(Signal::CONT);
        Some(Instant::now() + GRACE_TO_EXIT)
    };
    while !ranks.is_empty() {
        match signals.next(kill_at.or(policy.deadline())) {
            Some(SIGCHLD) => {
                let exits = ranks.reap();
                if kill_at.is_none() && !exits.is_empty() {
                    policy.handle_exits(exits, &mut ranks);
                }
            }
            Some(SIGTSTP) => {
                ranks.signal(Signal::TSTP);
                let _ = raise(SIGSTOP);
                ranks.signal(Signal::CONT);
            }
            // Only a second Ctrl-C means "now": `timeout` and others send SIGTERM twice.
            Some(SIGINT) if interrupt.is_some() => ranks.signal(Signal::KILL),
            Some(_) if interrupt.is_some() => {}
            Some(signal) => {
                interrupt = Some(signal);
                kill_at =
                    ask_to_end(&ranks, if signal == SIGINT { Signal::INT } else { Signal::TERM });
            }
            None if kill_at.is_some() => kill_at = ask_to_end(&ranks, Signal::KILL),
            None => {
                if let Next::EndTheRest = policy.handle_deadline(&mut ranks) {
                    kill_at = ask_to_end(&ranks, Signal::TERM);
                }
            }
        }
    }
    policy.outcome(interrupt)
}
