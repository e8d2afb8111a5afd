//! The settings of the job that a group grows into.

use allfold_collectives::GroupSpec;
use allfold_transport_core::Result;

use super::settings::{AggregatorAddress, OffloadTarget};
use super::{Options, Settings};

impl Options {
    #[doc(hidden)]
    pub fn name_or(&self, inherited: &str) -> String {
        self.name.as_deref().unwrap_or(inherited).to_owned()
    }

    pub(crate) fn has_place_to_meet(&self) -> bool {
        self.given.has_place_to_meet()
    }

    /// Fills in what was not set from a running `job`, and from its `group` that grows. The name
    /// stays the one that newcomers know the job by.
    #[doc(hidden)]
    pub fn resolve_over(&self, job: &Settings, group: &GroupSpec) -> Result<Settings> {
        let mut group = group.clone();
        let shared = Self { backend: None, ..self.or_offload(group.offload) };
        shared.apply_to(&mut group, "")?;

        let (mut given, mut verbs) = (job.given.clone(), job.verbs.clone());
        if self.has_place_to_meet() {
            (given.address, given.store) = (self.given.address.clone(), self.given.store.clone());
        }
        given.id = self.given.id.clone().or(given.id);
        verbs.ports = self.verbs.ports.clone().or(verbs.ports);
        verbs.gid_index = self.verbs.gid_index.or(verbs.gid_index);
        verbs.mtu = self.verbs.mtu.or(verbs.mtu);
        Ok(Settings {
            backend: self.backend.unwrap_or(job.backend),
            algorithm: group.algorithm,
            wide: group.wide,
            reproducible: group.reproducible,
            strict: group.strict,
            offload: group.offload,
            aggregator: self.offload_target_over(job),
            timeout: group.timeout,
            interface: self.interface.clone().or(job.interface.clone()),
            verbs,
            ucx_library: self.ucx_library.clone().or(job.ucx_library.clone()),
            token: self.token.as_ref().unwrap_or(&job.token).clone(),
            log: self.log.unwrap_or(job.log),
            name: self.name.as_ref().unwrap_or(&job.name).clone(),
            attempt: self.attempt.unwrap_or(job.attempt),
            is_newcomer: false,
            while_waiting: self.while_waiting.or(job.while_waiting),
            given,
            environment: job.environment.clone(),
        })
    }

    fn offload_target_over(&self, job: &Settings) -> Option<OffloadTarget> {
        let inherited = match &job.aggregator {
            _ if self.collnet_plugin.is_some() => {
                return self.collnet_plugin.clone().map(OffloadTarget::Plugin);
            }
            Some(OffloadTarget::Aggregator(inherited)) => inherited.clone(),
            other if self.aggregator.is_none() => return other.clone(),
            _ => {
                let token = job.environment.bytes("ALLFOLD_AGGREGATOR_TOKEN").unwrap_or(b"");
                AggregatorAddress { address: String::new(), token: super::Token(token.into()) }
            }
        };
        Some(OffloadTarget::Aggregator(AggregatorAddress {
            address: self.aggregator.clone().unwrap_or(inherited.address),
            token: self.aggregator_token.clone().unwrap_or(inherited.token),
        }))
    }
}
