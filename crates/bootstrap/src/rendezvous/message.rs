//! The protocol between rank 0's server and each client. Every message follows its length.
//!
//! ```text
//! server                     client
//!   hello               ->         the server speaks first, so no rank writes to another program
//!                       <-  hello, Register
//!   Accepted or Refused ->         or Failed, to a rank of another job or an earlier attempt
//!                       <-  Entry  } once for each all-gather,
//!   Entries, ...        ->         } unless the server answers Failed
//! ```
//!
//! Until the first all-gather is answered, an end whose start-up is cancelled sends `Cancel`.
//!
//! A newcomer sends `Apply` in place of `Register`, to the reception of a group that grows. After
//! `Accepted` it gets `Invite` and then `Confirm`, with a `Heartbeat` each second between
//! them, or it leaves with `Failed`.
//!
//! Each hello has a nonce, and each end proves the token by an HMAC of both nonces (Krawczyk,
//! Bellare and Canetti, "HMAC: Keyed-Hashing for Message Authentication", RFC 2104, 1997).

use std::io;

use allfold_transport_core::{JobKey, WIRE_VERSION};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::entries::{Delta, MAX_ENTRY_BYTES};
use super::process::Process;
use crate::launcher::identity::MAX_IDENTITY_BYTES;
use crate::launcher::variables::MAX_RANKS;
use crate::options::Token;
use crate::support::wire;
use crate::support::wire::WireError;

const MAX_MESSAGE_BYTES: usize = 4096;
/// In every wire version, a hello starts with this and the version, so that each end can name both.
const MAGIC: &[u8] = b"\0allfold";
/// The remedy for a wrong proof.
pub(super) const SAME_TOKEN: &str =
    "set the same ALLFOLD_TOKEN on every rank, or let all hosts have the same ~/.allfold-token";

type Nonce = [u8; 32];
type Proof = [u8; 32];

/// The nonce in the other end's hello, or else its wire version, which is not ours.
pub(super) type Hello = Result<Nonce, u32>;

/// The rank that a process claims, and the job that it claims it in.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Registration {
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) attempt: u32,
    pub(super) process: Process,
    /// The job's identity.
    #[serde(deserialize_with = "wire::at_most::<MAX_IDENTITY_BYTES, _, _, _>")]
    pub(super) job: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Message {
    Register(Proof, Registration),
    Accepted(Proof),
    /// The client's proof was wrong.
    Refused,
    /// A rank's part of an all-gather, and how many more milliseconds it will wait for the others.
    Entry(#[serde(deserialize_with = "wire::at_most::<MAX_ENTRY_BYTES, _, _, _>")] Vec<u8>, u64),
    /// Some of an all-gather's result.
    Entries(Vec<Delta>),
    Failed(WireError),
    /// The sender leaves, and may come again.
    Cancel,
    /// A newcomer's `Register`. Its size is 0 if no launcher has given it a rank.
    Apply(Proof, Registration),
    /// This many bytes follow, which tell a newcomer of the new job.
    Invite(u32),
    /// The members go on in the new job.
    Confirm,
    /// Tells a newcomer that rank 0 still runs.
    Heartbeat,
}

impl Message {
    pub(super) fn frame(&self) -> Vec<u8> {
        frame(&wire::encode(self))
    }

    /// Fails with `InvalidData` on what is no message. Cancelling loses the place in the stream.
    pub(super) async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let is_possible = |message: &Self| match message {
            Self::Register(_, it) => it.rank < it.size && it.size as usize <= MAX_RANKS,
            _ => true,
        };
        receive(stream, |body| wire::decode(body).filter(is_possible)).await
    }
}

pub(super) fn hello_frame(nonce: &Nonce) -> Vec<u8> {
    frame(&[MAGIC, &WIRE_VERSION.to_le_bytes(), nonce].concat())
}

/// Fails as [`Message::receive`] does.
pub(super) async fn receive_hello(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Hello> {
    let decode = |body: &[u8]| {
        let (&version, nonce) = body.strip_prefix(MAGIC)?.split_first_chunk()?;
        match u32::from_le_bytes(version) {
            WIRE_VERSION => nonce.try_into().ok().map(Ok),
            other => Some(Err(other)),
        }
    };
    receive(stream, decode).await
}

fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

async fn receive<T>(
    stream: &mut (impl AsyncRead + Unpin),
    decode: impl FnOnce(&[u8]) -> Option<T>,
) -> io::Result<T> {
    let mut buffer = [0; MAX_MESSAGE_BYTES];
    let len = stream.read_u32_le().await? as usize;
    let body = buffer.get_mut(..len).ok_or(io::ErrorKind::InvalidData)?;
    stream.read_exact(body).await?;
    decode(body).ok_or(io::ErrorKind::InvalidData.into())
}

/// Who gives a proof. It is part of the proof, so neither end can echo the other's.
#[derive(Clone, Copy)]
pub(super) enum Prover {
    Server,
    Client,
}

/// What the ranks of one job derive from their token and secret.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    pub(super) key: JobKey,
    /// Starts the server's nonces, so that a client can tell it from a later owner of its port.
    nonce_prefix: [u8; 8],
}

impl Keys {
    pub(super) fn new(token: &Token, secret: &[u8]) -> Self {
        let JobKey(hash) = JobKey::derive(&[b"sign", secret]);
        let key = JobKey::derive(&[b"meeting", &token.0, secret]);
        Self { key, nonce_prefix: std::array::from_fn(|i| hash[i]) }
    }

    pub(super) fn server_nonce(&self) -> Nonce {
        let mut nonce = JobKey::random().0;
        nonce[..self.nonce_prefix.len()].copy_from_slice(&self.nonce_prefix);
        nonce
    }

    pub(super) fn is_servers(&self, nonce: &Nonce) -> bool {
        nonce.starts_with(&self.nonce_prefix)
    }
}

/// Proofs of the token that hold for one connection only.
pub(super) struct Challenge {
    pub(super) key: JobKey,
    pub(super) server_nonce: Nonce,
    pub(super) client_nonce: Nonce,
}

impl Challenge {
    pub(super) fn prove(&self, prover: Prover) -> Proof {
        self.key.prove(&[&[prover as u8], &self.server_nonce, &self.client_nonce])
    }

    pub(super) fn verify(&self, prover: Prover, proof: &Proof) -> bool {
        self.key.verify(&[&[prover as u8], &self.server_nonce, &self.client_nonce], proof)
    }
}
