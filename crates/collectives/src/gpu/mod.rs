//! Calls on GPU memory, which are ordered on the caller's stream.
//!
//! Such a call takes its place in its group's queue like any other. When its turn comes, it waits
//! for its stream, and then alternates between commands for its kernel and *exchanges*: ordinary
//! calls on host memory, which bear its stamp. It takes one of two ways, which all ranks know
//! beforehand: one [pass](pass) through the peers' memory, or a [pipeline](pipeline) of pieces.

mod enqueue;
mod guard;
mod pass;
mod pauses;
mod pipeline;
mod request;
mod retiring;
mod station;
mod turns;

use allfold_transport_core::{Channels, Error, Result};

pub(crate) use self::enqueue::{pipeline_shape, prepare};
pub(crate) use self::guard::Guard;
use self::pass::Pass;
pub(crate) use self::pauses::{LONGEST_PAUSE, next_look};
use self::pipeline::Pipeline;
pub(crate) use self::retiring::Retiring;
pub use self::station::{GpuGroup, Member, Station};
pub(crate) use self::turns::Turns;
use crate::request::Request;
use crate::spec::GroupSpec;

/// What a call on GPU memory needs next.
pub(crate) enum Next {
    /// Its stream must reach it.
    Stream,
    /// Its kernel must complete a command.
    Kernel,
    /// This must run to its end. Its buffers belong to the call.
    Exchange(Request),
    /// It cannot go on, perhaps because this rank has failed or gone. Unless word of that comes
    /// soon, the error stands.
    Doubt(usize, Error),
    End,
}

/// What a call works with.
pub(crate) struct Context<'a> {
    pub request: &'a Request,
    pub spec: &'a GroupSpec,
    pub channels: &'a mut Channels,
    pub guard: &'a mut Option<Guard>,
}

enum Way {
    /// A barrier, and whether it has begun.
    Barrier(bool),
    Pass(Pass),
    Pipeline(Pipeline),
}

/// A call that has been put on a stream. Dropping it lets that stream go on.
pub(crate) struct GpuCall {
    turns: Turns,
    way: Way,
}

impl GpuCall {
    /// Whether kernels work in the peers' memory.
    pub fn is_pass(&self) -> bool {
        matches!(self.way, Way::Pass(_))
    }

    /// Does what can be done now. The last exchange must have ended.
    pub fn advance(&mut self, context: &mut Context<'_>) -> Result<Next> {
        if !self.turns.has_arrived() {
            return Ok(Next::Stream);
        }
        match &mut self.way {
            Way::Barrier(has_begun) => Ok(match std::mem::replace(has_begun, true) {
                false => Next::Exchange(context.request.clone()),
                true => Next::End,
            }),
            Way::Pass(pass) => pass.advance(&mut self.turns, context),
            Way::Pipeline(pipeline) => pipeline.advance(&mut self.turns, context),
        }
    }

    /// Keeps the kernel busy during an exchange.
    pub fn feed(&mut self) {
        if let Way::Pipeline(pipeline) = &mut self.way {
            pipeline.feed(&mut self.turns);
        }
    }
}
