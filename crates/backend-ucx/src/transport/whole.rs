//! Whole buffers, between neighbours: one tagged message for each chunk, one after another.

use allfold_transport_core::{Peer, Span, Ticket};

use super::UcxTransport;
use super::transfers::{Role, Transfer, on_host};
use crate::ffi::*;
use crate::link::{Link, State};
use crate::loan::Loan;
use crate::worker::Request;
use crate::workers::{WorkerId, Workers};

impl Transfer {
    /// Asks UCX to move the current chunk. `None` for an access, or a send without an endpoint.
    fn post(&self, workers: &Workers, link: &Link) -> Option<Request> {
        let (call, datatype) = (workers.call, workers.loan_datatype);
        let mut params = ucp_request_param_t { datatype, ..on_host(UCP_OP_ATTR_FIELD_DATATYPE) };
        let request = match (&self.role, link.state) {
            // SAFETY: the transfer keeps the loan until the request ends.
            (Role::Send { tag, loan }, State::Open(endpoint)) => unsafe {
                (call.ucp_tag_send_nbx)(endpoint.0, loan.handle(), 1, *tag, &params)
            },
            (Role::Receive { loan, .. }, _) => {
                // Some versions lose the status of a truncated receive that ends at once.
                params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
                let (worker, tag) = (workers[link.worker].handle, self.ticket.0);
                // SAFETY: as above.
                unsafe { (call.ucp_tag_recv_nbx)(worker, loan.handle(), 1, tag, u64::MAX, &params) }
            }
            _ => return None,
        };
        Some(request.into())
    }

    /// Posts the next chunk when one has moved. Returns how the last request ended, if it has.
    pub(super) fn advance(&mut self, workers: &Workers, link: &Link) -> Option<ucs_status_t> {
        loop {
            let status = workers.outcome(&mut self.request)?;
            let has_more = match &self.role {
                Role::Send { loan, .. } if loan.is_revoked() => false,
                role => status == UCS_OK && role.loan().is_some_and(Loan::advance),
            };
            if !has_more {
                return Some(status);
            }
            self.request = self.post(workers, link).unwrap_or(Request::Ended(UCS_ERR_CANCELED));
        }
    }
}

impl UcxTransport {
    /// `None` unless `peer` is a neighbour.
    ///
    /// # Safety
    ///
    /// `span` is lent until the ticket ends.
    pub(super) unsafe fn start_whole(
        &mut self,
        peer: Peer,
        span: Span,
        role: impl FnOnce(Loan) -> Role,
    ) -> Option<Ticket> {
        self.reach(peer);
        let link = self.links.get(peer);
        if link.worker == WorkerId::COMMON || link.state == State::Ended {
            return None;
        }
        let loan = self.transfers.spare_loans.pop().unwrap_or_default();
        // SAFETY: the last request of a spare loan has ended. A ticket ends only with its last
        // chunk, or with the loan's revocation.
        unsafe { loan.lend(span) };
        let (ticket, request) = (Ticket(self.transfers.next_number()), Request::Ended(UCS_OK));
        let mut transfer = Transfer { ticket, peer, request, role: role(loan) };
        transfer.request = transfer.post(&self.workers, link)?;
        self.transfers.under_way.push(transfer);
        Some(ticket)
    }

    /// Receives whose senders gave up too stay until their link ends, so this is not for every poll.
    pub(super) fn reap_revoked(&mut self) {
        let Self { transfers, workers, links, .. } = self;
        transfers.revoked.retain_mut(|it| it.advance(workers, links.get(it.peer)).is_none());
    }

    /// Frees the buffer of `ticket` at once, and returns whether that was a whole one under way.
    /// A send is then never sealed, so its receiver does not take what arrives for the message.
    pub(super) fn take_back(&mut self, ticket: Ticket) -> bool {
        let is_its = |it: &mut Transfer| it.ticket == ticket && it.role.loan().is_some();
        let Some(transfer) = self.transfers.under_way.extract_if(.., is_its).next() else {
            return false;
        };
        transfer.role.loan().into_iter().for_each(Loan::revoke);
        self.transfers.revoked.push(transfer);
        true
    }
}
