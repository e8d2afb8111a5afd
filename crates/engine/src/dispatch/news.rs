//! What comes from peers outside the calls' own frames.

use allfold_in_network::Message;
use allfold_transport_core::{Event, News, Peer};

use super::Engine;
use crate::control::Control;
use crate::group_id::GroupId;
use crate::history::HistoryReport;

impl Engine {
    /// Polls the transport, and acts on what peers have said.
    pub fn poll(&mut self) {
        self.channels().poll();
        self.read_news();
        self.channels().flush();
    }

    /// Moves the frames at the heads of the links to the unexpected-message queue, and reads on.
    pub(super) fn unpark(&mut self) {
        self.channels().unpark();
        self.read_news();
    }

    #[inline(never)]
    pub(super) fn read_news(&mut self) {
        let aggregator = self.services.aggregator();
        while let Some(news) = self.channels().next_news() {
            match news {
                News::Control(peer, bytes) if peer == aggregator => match Message::decode(&bytes) {
                    Some(message) => self.handle_aggregator(message),
                    None => self.channels().transport().abort(peer, "it sent a malformed message"),
                },
                News::Control(peer, bytes) => match Control::decode(&bytes) {
                    Some(message) => self.handle_control(peer, message),
                    None => self
                        .channels()
                        .transport()
                        .abort(peer, "it sent a malformed control message"),
                },
                News::Arrival(key, peer) => self.handle_arrival(key, peer),
                News::Lost(peer) if peer == aggregator => {}
                News::Lost(peer) => self.handle_loss(peer),
                News::Outage(Event::Notice(what)) => {
                    self.services.warn(format!("rank {}: {what}", self.services.own().0))
                }
                News::Outage(Event::Interrupted { peer, .. }) if peer == aggregator => {}
                News::Outage(event) => {
                    self.detect(self.services.now(), |it, input| it.handle_outage(input, event))
                }
            }
        }
    }

    /// Reads the frames that `peer` has sent with `message_key`, if its group is open.
    pub(super) fn handle_arrival(&mut self, message_key: u64, peer: Peer) {
        if let Some((id, rank)) = self.groups.member(message_key & !1, peer) {
            match self.heaps.get(id) {
                Some(_) => self.with_heap(id, |heap, context| heap.read_from(context, rank)),
                None => self.with_matcher(id, |matcher, context| matcher.read_from(context, rank)),
            }
            self.services.is_dirty = true;
        }
    }

    fn handle_loss(&mut self, peer: Peer) {
        self.detect(self.services.now(), |detector, input| detector.handle_loss(input, peer));
        for id in self.heaps.ids() {
            if let Some(rank) = self.groups.get(id).and_then(|group| group.spec().find(peer)) {
                self.with_heap(id, |heap, context| heap.handle_loss(context, rank));
            }
        }
    }

    fn handle_aggregator(&mut self, message: Message) {
        let is_its = |&id: &GroupId| self.groups[id].has_session(message.key());
        let Some(id) = self.groups.ids().into_iter().find(is_its) else { return };
        if let Some(error) = self.groups[id].handle_aggregator(message, &self.services) {
            self.fail(id, error);
        }
        self.services.is_dirty = true;
    }

    fn handle_control(&mut self, peer: Peer, message: Control) {
        let endings = self.mismatches.endings();
        if let Control::GroupFailed { key, failure } = &message {
            endings.handle_failure(*key, failure.to_error());
        }
        match message {
            Control::FailureInJob(failure) => self.services.spread_in_job(&failure, None, false),
            Control::Goodbye(goodbye) => self.services.failures.peers.note_goodbye(peer, goodbye),
            Control::Probe(_)
            | Control::ProbeReply(_)
            | Control::IndirectProbe(_)
            | Control::Ended { .. }
            | Control::Trace { .. }
            | Control::TraceResult { .. } => self
                .detect(self.services.now(), |it, input| it.handle_message(input, peer, message)),
            Control::GroupEnded { key, report, wants_answer } => {
                let rank = (&self.groups, &mut self.services);
                if self.mismatches.handle_group_ended(rank, (key, peer), report, wants_answer) {
                    self.compare_with_ended_peers();
                }
            }
            Control::Arrays { key, first, arrays } => {
                match self.groups.member(key, peer).filter(|&(id, _)| self.heaps.get(id).is_some())
                {
                    Some((id, rank)) => {
                        self.with_heap(id, |heap, context| {
                            heap.handle_arrays(context, rank, first, arrays)
                        });
                        self.services.is_dirty = true;
                    }
                    None => endings.handle_arrays(&self.services.env, (key, peer), first, arrays),
                }
            }
            Control::History { key, report } if endings.is_waiting(key) => {
                endings.handle_answer(key, peer, report)
            }
            Control::GroupFailed { key, .. }
            | Control::Leaving { key, .. }
            | Control::HistoryRequest { key }
            | Control::History { key, .. }
            | Control::Shrink { key, .. } => match self.groups.member(key, peer) {
                Some((id, rank)) => self.handle_for_group(id, rank, message),
                None => self.handle_for_absent_group(key, peer, message),
            },
        }
    }

    pub(super) fn handle_for_group(&mut self, id: GroupId, rank: usize, message: Control) {
        let group = &self.groups[id];
        match message {
            Control::GroupFailed { failure, .. } => {
                self.fail_with(id, failure.to_error(), failure, false)
            }
            Control::Leaving { key, failure } => {
                self.services.failures.peers.note_leaving(key, group.spec().peer(rank), failure)
            }
            Control::HistoryRequest { key } => {
                let answer = Control::History { key, report: group.report_history() };
                self.services.send(group.spec().peer(rank), &answer);
            }
            Control::History { report, .. } => self.mismatches.handle_history(id, rank, report),
            Control::Shrink { message, .. } => {
                self.membership.handle((id, group.spec()), &mut self.services, rank, message)
            }
            _ => unreachable!("no other message is for a group"),
        }
    }

    /// The group is closed here, or has yet to be made.
    fn handle_for_absent_group(&mut self, key: u64, peer: Peer, message: Control) {
        match &message {
            Control::HistoryRequest { .. } => {
                return self
                    .services
                    .send(peer, &Control::History { key, report: HistoryReport::default() });
            }
            Control::GroupFailed { failure, .. } => _ = self.services.failures.note(failure),
            Control::Shrink { .. } | Control::Leaving { .. } => {}
            _ => return,
        }
        if !self.channels().is_closed(key) {
            self.early.keep(key, peer, message);
        }
    }
}
