//! Control messages for groups that this rank has yet to make.

use std::collections::VecDeque;

use allfold_transport_core::Peer;

use super::Control;

const MOST_KEPT: usize = 1024;

/// Each with its group's key and its sender, oldest first.
#[derive(Default)]
pub(crate) struct EarlyMessages(VecDeque<(u64, Peer, Control)>);

impl EarlyMessages {
    pub fn keep(&mut self, key: u64, peer: Peer, message: Control) {
        // Any one failure notice is enough for a group. The other messages each speak for their sender.
        let is_notice = |it: &Control| matches!(it, Control::GroupFailed { .. });
        let has_notice = || self.0.iter().any(|(its, _, it)| *its == key && is_notice(it));
        if !(is_notice(&message) && has_notice()) {
            self.0.drain(..self.0.len().saturating_sub(MOST_KEPT - 1));
            self.0.push_back((key, peer, message));
        }
    }

    pub fn take(&mut self, key: u64) -> Option<(Peer, Control)> {
        let at = self.0.iter().position(|(its, ..)| *its == key)?;
        self.0.remove(at).map(|(_, peer, message)| (peer, message))
    }
}
