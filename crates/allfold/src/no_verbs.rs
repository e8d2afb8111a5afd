//! What a build without the verbs back end says of it.

use allfold_transport_core::{Error, ErrorKind, Peer, Result};

#[derive(Debug, Clone, Default)]
pub struct VerbsConfig {
    pub ports: Option<String>,
    pub gid_index: Option<u8>,
    pub mtu: Option<u32>,
}

pub enum VerbsEndpoint {}

impl VerbsEndpoint {
    pub fn open(_: &VerbsConfig) -> Result<Self> {
        Err(Error::new(ErrorKind::Unavailable, "this build of allfold lacks the verbs back end"))
    }

    pub fn describe(&self) -> Vec<String> {
        match *self {}
    }

    pub fn offer(&self) -> u64 {
        match *self {}
    }

    pub fn into_transport<T>(
        self,
        _: Peer,
        _: &[u64],
        _: T,
    ) -> Result<allfold_backend_shm::ShmTransport> {
        match self {}
    }
}
