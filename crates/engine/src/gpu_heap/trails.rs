//! Follows copies that report nothing themselves, because that would cost them a third of their speed.
//!
//! Each stream's latest such copies are one RMA operation, with an event behind the last. Only when
//! somebody asks is that event made to report.

use allfold_gpu_core::{CheckedStream, Event, Gpu};
use allfold_transport_core::Result;

use crate::rma::{OpId, OpTracker};

/// With more streams than this, all are made to report.
const MOST_TRAILS: usize = 32;

struct Trail {
    event: Box<dyn Event>,
    /// The id of its stream, and its RMA operation, until it has been made to report.
    unreported: Option<(u64, OpId)>,
}

#[derive(Default)]
pub(super) struct Trails(Vec<Trail>);

impl Trails {
    /// Follows all that is `on` a stream now.
    pub fn extend(
        &mut self,
        (gpu, tracker): (&dyn Gpu, &OpTracker),
        on: CheckedStream,
    ) -> Result<()> {
        let is_its = |trail: &&mut Trail| trail.unreported.is_some_and(|(id, _)| id == on.id);
        if let Some(trail) = self.0.iter_mut().find(is_its) {
            return trail.event.record(on.stream);
        }
        if self.0.iter().all(|trail| trail.unreported.is_some()) {
            match self.0.len() {
                MOST_TRAILS => self.report(tracker)?,
                _ => self.0.push(Trail { event: gpu.event()?, unreported: None }),
            }
        }
        let trail =
            self.0.iter_mut().find(|it| it.unreported.is_none()).expect("one was just freed");
        trail.event.record(on.stream)?;
        trail.unreported = Some((on.id, tracker.reserve()?));
        Ok(())
    }

    /// Has all the RMA operations end once their streams have passed them.
    pub fn report(&mut self, tracker: &OpTracker) -> Result<()> {
        for Trail { event, unreported } in &mut self.0 {
            let Some((_, op)) = *unreported else { continue };
            let flags = tracker.flags(op);
            // SAFETY: the tracker's memory outlives all its RMA operations.
            unsafe { event.report(flags.status, flags.done) }?;
            *unreported = None;
        }
        Ok(())
    }
}
