//! What happens to calls that cannot move: frames are cleared away, peers asked, deadlines kept.

use std::time::Duration;

use super::Engine;

/// How long frames may sit at the head of a link while nothing moves. They hide control messages
/// and hold their sender's slots, but a frame that is left there is read without a copy.
const PARKING_LIMIT: Duration = Duration::from_millis(10);
/// How long a call waits before it asks whether its peer still has the group open.
pub(crate) const WATCH_AFTER: Duration = Duration::from_millis(100);

impl Engine {
    /// Returns when to come back, which is `now` if there may be work at once.
    pub(super) fn check_stalls(&mut self, now: Duration, about_to_sleep: bool) -> Option<Duration> {
        let parking = self.check_parking(now, about_to_sleep);
        // What was just stashed must be read before its sender can be called lost.
        if parking == Some(now) {
            return parking;
        }
        let come_back = [parking, self.check_groups(now), self.check_mail(now)];
        self.machine.channels.flush();
        come_back.into_iter().flatten().min()
    }

    fn check_groups(&mut self, now: Duration) -> Option<Duration> {
        let channels = &mut self.machine.channels;
        let mut come_back = None::<Duration>;
        for &id in &self.busy {
            let group = &mut self.groups[id].group;
            let Some(awaited) = group.awaited else { continue };
            let since = *group.stalled_since.get_or_insert(now);
            let deadline = since.saturating_add(group.spec.timeout);
            let rank = || group.spec.rank_of(channels.peer(awaited));
            // A peer may finish and close before this end hears that its last send is over.
            let ending = channels.ending(awaited).filter(|_| !channels.is_sending(awaited));
            let failure = if let Some(cause) = ending {
                self.host.lost(&group.spec, rank(), cause)
            } else if now >= deadline {
                self.host.late(&group.spec, rank())
            } else {
                let mut due = deadline;
                match now >= since + WATCH_AFTER {
                    true => channels.watch(awaited),
                    false => due = due.min(since + WATCH_AFTER),
                }
                come_back = Some(come_back.map_or(due, |sooner| sooner.min(due)));
                continue;
            };
            self.fail(id, failure);
            return Some(now);
        }
        come_back
    }

    fn check_parking(&mut self, now: Duration, about_to_sleep: bool) -> Option<Duration> {
        let channels = &mut self.machine.channels;
        if !channels.has_parked_frames() {
            self.parked_since = None;
            return None;
        }
        let due = *self.parked_since.get_or_insert(now) + PARKING_LIMIT;
        // Two ranks that each wait for room would otherwise wait for each other.
        if now < due && !(about_to_sleep && channels.is_congested()) {
            return Some(due);
        }
        channels.unpark();
        self.parked_since = None;
        Some(now)
    }
}
