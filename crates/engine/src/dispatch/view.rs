//! The engine's side of the failure detector: what it shows, and what it is asked to do.

use std::time::Duration;

use allfold_transport_core::Channels;

use super::Engine;
use crate::group::Groups;
use crate::health::{Action, Calls, Detector, Input, Status};
use crate::p2p::Matchers;
use crate::services::Services;

struct View<'a> {
    groups: &'a Groups,
    matchers: &'a Matchers,
    channels: &'a Channels,
}

impl Calls for View<'_> {
    fn status(&self, key: u64) -> Option<Status<'_>> {
        let id = self.groups.find(key & !1)?;
        let status @ Status { group, .. } = self.groups[id].status(self.channels);
        if key == group.key {
            return Some(status);
        }
        let wait = self.matchers.get(id).and_then(|matcher| matcher.longest_wait());
        Some(Status { timeout: group.timeout, wait, collective: None, ..status })
    }

    fn describe(&self, key: u64) -> String {
        let Some(id) = self.groups.find(key & !1) else { return String::new() };
        let matcher = self.matchers.get(id).filter(|_| key & 1 == 1);
        matcher.map_or_else(|| self.groups[id].describe_call(), |matcher| matcher.describe_call())
    }

    fn busy(&self) -> Vec<u64> {
        let collectives = self.groups.busy().iter().map(|&id| self.groups[id].spec().key);
        let messages = self.matchers.busy().iter().map(|&id| self.groups[id].spec().message_key());
        collectives.chain(messages).collect()
    }
}

impl Engine {
    /// Takes one `step` of the detector, and carries out its actions.
    pub(super) fn detect<T>(
        &mut self,
        now: Duration,
        step: impl FnOnce(&mut Detector, &mut Input) -> T,
    ) -> T {
        let Services { datapath, env, failures, .. } = &mut self.services;
        let calls =
            &View { groups: &self.groups, matchers: &self.matchers, channels: &datapath.channels };
        let result = step(
            &mut self.detector,
            &mut Input { calls, links: calls.channels, env, failures, now },
        );
        while let Some(action) = self.detector.poll_action() {
            self.carry_out(action);
        }
        result
    }

    fn carry_out(&mut self, action: Action) -> Option<()> {
        match action {
            Action::Send(peer, message) => self.services.send(peer, &message),
            Action::Fail(key, error) => self.fail(self.groups.find(key)?, error),
            Action::Compare(key, rank, mark) => {
                let id = self
                    .groups
                    .find(key)
                    .filter(|&id| self.groups[id].history().contradicts(mark))?;
                self.investigate_mismatch(id, rank);
            }
            Action::Mismatch(key, rank) => self.investigate_mismatch(self.groups.find(key)?, rank),
            Action::Diagnose(key, diagnosis) => {
                self.matchers.get_mut(self.groups.find(key)?)?.diagnosis = diagnosis
            }
            Action::EndLink(peer, cause) => self.channels().transport().abort(peer, &cause),
            Action::Warn(message) => self.services.warn(message),
        }
        Some(())
    }
}
