//! When a link makes a queue pair on one rail, and when it may use it. This has no I/O and no clock.
//!
//! Both ends go through *rounds*, one for each queue pair, with messages that arrive in order:
//!
//! ```text
//! Idle --sends Offer--> Offered --has Offer, sends Ready--> Connected --has Ready--> Probing --> Up
//!  ^                                                                                            |
//!  +------ has Closed ------ Closing <------ sends Closed, from any phase, after a failure -----+
//! ```
//!
//! Either end starts a round, and the other joins it. Each sends one `Closed` in each round, which
//! ends when an end has both sent and had one. So the messages need no round's number.

/// The longest wait between rounds, in ticks of the transport's timer.
const MAX_BACKOFF_TICKS: u8 = 16;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Idle,
    Offered,
    /// It can receive, and waits to hear that the peer can.
    Connected,
    /// A first request tries the path, which may be cut where neither port sees it.
    Probing,
    Up,
    /// It has no queue pair, and waits to hear that the peer has none, and what had arrived.
    Closing,
}

#[derive(Default)]
pub(crate) struct Handshake {
    phase: Phase,
    /// Whether this round has been up.
    was_up: bool,
    backoff_ticks: u8,
    ticks_left: u8,
    rest_ticks: u8,
}

impl Handshake {
    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Moves on if it is in the phase before `next`, and returns whether it was.
    pub fn step_to(&mut self, next: Phase) -> bool {
        use Phase::*;
        let step = (self.phase, next);
        if !matches!(
            step,
            (Idle, Offered) | (Offered, Connected) | (Connected, Probing) | (Probing, Up)
        ) {
            return false;
        }
        (self.phase, self.was_up) = (next, next == Up);
        true
    }

    /// Returns whether this end has yet to send its `Closed`.
    pub fn close(&mut self) -> bool {
        std::mem::replace(&mut self.phase, Phase::Closing) != Phase::Closing
    }

    /// Both ends have closed. The wait doubles with each round that does not come up.
    pub fn end_round(&mut self) {
        let doubled = (2 * self.backoff_ticks).clamp(1, MAX_BACKOFF_TICKS);
        let backoff_ticks = if self.was_up { 1 } else { doubled };
        let (ticks_left, rest_ticks) = (backoff_ticks, self.rest_ticks);
        *self = Self { backoff_ticks, ticks_left, rest_ticks, ..Self::default() };
    }

    /// Takes part in no round for `ticks`, and then for as long as other links may need to start
    /// theirs. So one that keeps failing cannot use up their turns at a port that rests.
    pub fn rest(&mut self, ticks: u8) {
        self.rest_ticks = ticks + MAX_BACKOFF_TICKS + 1;
    }

    pub fn is_resting(&self) -> bool {
        self.rest_ticks > 0
    }

    /// Whether requests of either end may wait for this round to end.
    pub fn awaits_receipt(&self) -> bool {
        self.phase == Phase::Closing && self.was_up
    }

    /// Returns whether a round is due.
    pub fn tick(&mut self) -> bool {
        self.ticks_left = self.ticks_left.saturating_sub(1);
        self.rest_ticks = self.rest_ticks.saturating_sub(1);
        self.phase == Phase::Idle && self.ticks_left == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_a_limit_and_starts_again_after_a_success() {
        let mut handshake = Handshake::default();
        let mut wait_after = |phases: &[Phase]| {
            assert!(phases.iter().all(|&phase| handshake.step_to(phase)));
            assert!(handshake.close() && !handshake.close() && !handshake.tick());
            assert_eq!(handshake.awaits_receipt(), phases.contains(&Phase::Up));
            handshake.end_round();
            (1..100).find(|_| handshake.tick())
        };
        let waits = [(); 6].map(|()| wait_after(&[Phase::Offered]));
        assert_eq!(waits, [1, 2, 4, 8, 16, 16].map(Some));
        let all = [Phase::Offered, Phase::Connected, Phase::Probing, Phase::Up];
        assert_eq!([wait_after(&all), wait_after(&[])], [Some(1), Some(2)]);
    }
}
