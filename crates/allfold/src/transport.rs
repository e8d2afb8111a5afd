//! Carry allfold's data over a back end of your own.
//!
//! Implement [`Transport`], which only moves frames, and test it with
//! [`conformance`](crate::conformance). [`Communicator::over`] then gives collectives, messages,
//! groups and the naming of faults on it. The example `own_backend` does all three.

use allfold_bootstrap::growth::Origin;
use allfold_bootstrap::{self as bootstrap, Options, invalid};
use allfold_collectives::Offload;
use allfold_transport_core::Result;
#[doc(hidden)]
pub use allfold_transport_core::ram;
pub use allfold_transport_core::{
    Arm, Claim, Event, Frame, Header, LinkFacts, PAYLOAD_ALIGN, Peer, Post, Span, Ticket, Transport,
};

use crate::communicator::Communicator;

impl Communicator {
    /// Rank `rank` of a job of `size` ranks, whose links are those of your own `transport`.
    ///
    /// Nothing is sent, and nobody is waited for. So it is for you to see that the ranks trust each
    /// other, run the same version of allfold, and choose the same algorithm and numerics. All links
    /// must report the same [`LinkFacts`]. Each rank counts as a node of its own, and there is no
    /// aggregator. Options that only start-up uses, such as the back end and address, are ignored.
    pub fn over(
        transport: impl Transport + 'static,
        rank: usize,
        size: usize,
        options: &Options,
    ) -> Result<Self> {
        let mut settings = options.resolve()?;
        // An aggregator knows a job by a key, which these ranks do not share.
        if settings.offload == Offload::Required {
            return Err(invalid(
                "offload is required, but only the built-in back ends can offload",
            ));
        }
        (settings.aggregator, settings.offload) = (None, Offload::Off);
        let joined = bootstrap::adopt(Box::new(transport), rank, size)?;
        let origin = Origin::without_rendezvous(settings.clone(), rank);
        Self::complete_join(joined, &settings, origin.into())
    }
}
