//! How a connection shows that it joins two ranks of one job. Nothing here does I/O.
//!
//! ```text
//! dialler                           listener
//!    | hello: magic, version, ranks, nonce |
//!    |------------------------------------>|
//!    |<------------------------------------| hello
//!    | terms, proof                        |
//!    |------------------------------------>|
//!    |<------------------------------------| verdict and terms, proof
//! ```
//!
//! Each proof covers both hellos, the terms so far and the prover's side, so it cannot be replayed
//! or reflected. The dialler proves first: a stranger that calls gets nothing to guess the key
//! from. The proofs are HMACs (RFC 2104).

use std::fmt;

use allfold_transport_core::{JobKey, Peer, WIRE_VERSION};

const MAGIC: [u8; 8] = *b"allfoldT";
const PROOF_LEN: usize = 32;
/// A byte of flags, a port and a serial number.
const TERMS_LEN: usize = 11;
const PROVEN_LEN: usize = TERMS_LEN + PROOF_LEN;
const DIALLER: &[u8] = b"tcp dialler";
const LISTENER: &[u8] = b"tcp listener";

/// One rank's place in its job.
#[derive(Debug, Clone, Copy)]
pub struct Member {
    /// This rank.
    pub me: Peer,
    /// How many ranks the job has.
    pub size: usize,
    /// The job's secret.
    pub key: JobKey,
}

/// The first message of each side.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hello {
    /// The sender.
    pub from: Peer,
    /// The rank that the sender takes the other side for.
    pub to: Peer,
    /// Never used before.
    pub nonce: [u8; 32],
}

impl Hello {
    /// The length on the wire, and of the longest message.
    pub const LEN: usize = 52;

    /// The bytes on the wire. Every version starts with the magic and its number.
    pub fn encode(&self) -> Vec<u8> {
        let [version, from, to] = [WIRE_VERSION, self.from.0, self.to.0].map(u32::to_le_bytes);
        [&MAGIC[..], &version, &from, &to, &self.nonce].concat()
    }

    /// Reads a hello from the start of `bytes`: `None` until they hold all of it, or a reason why
    /// they never will.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, Refusal> {
        if bytes.iter().zip(&MAGIC).any(|(byte, magic)| byte != magic) {
            return Err(Refusal::OtherProtocol);
        }
        let word = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        if let Some(version) = word(8).filter(|&version| version != WIRE_VERSION) {
            return Err(Refusal::Version(version));
        }
        let whole = || {
            let nonce = *bytes.get(20..)?.first_chunk()?;
            Some(Self { from: Peer(word(12)?), to: Peer(word(16)?), nonce })
        };
        Ok(whole())
    }
}

/// Which of a link's two connections this is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// It carries the frames.
    Data,
    /// It is idle, and its orderly close is proof that a rank has left.
    Lifeline,
}

/// What a side that wants the connection says with its proof.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    /// What the dialler wants it for.
    pub purpose: Purpose,
    /// A rank numbers its dials. If this connection is made, those up to this number are void.
    pub serial: u64,
    /// The sender has [shunned](allfold_transport_core::Transport::shun) the other side.
    pub is_shunning: bool,
    /// The dialler's port, as the sender sees it. A proxy between them calls from another.
    pub dialler_port: u16,
}

impl Terms {
    const IS_WANTED: u8 = 1;
    const IS_LIFELINE: u8 = 2;
    const IS_SHUNNING: u8 = 4;

    /// `None` declines.
    fn encode(terms: Option<Self>) -> [u8; TERMS_LEN] {
        let mut bytes = [0; TERMS_LEN];
        if let Some(Self { purpose, serial, is_shunning, dialler_port }) = terms {
            bytes[0] = Self::IS_WANTED
                | if purpose == Purpose::Lifeline { Self::IS_LIFELINE } else { 0 }
                | if is_shunning { Self::IS_SHUNNING } else { 0 };
            bytes[1..3].copy_from_slice(&dialler_port.to_le_bytes());
            bytes[3..].copy_from_slice(&serial.to_le_bytes());
        }
        bytes
    }

    fn decode([flags, low, high, serial @ ..]: [u8; TERMS_LEN]) -> Option<Self> {
        (flags & Self::IS_WANTED != 0).then_some(Self {
            purpose: if flags & Self::IS_LIFELINE != 0 { Purpose::Lifeline } else { Purpose::Data },
            serial: u64::from_le_bytes(serial),
            is_shunning: flags & Self::IS_SHUNNING != 0,
            dialler_port: u16::from_le_bytes([low, high]),
        })
    }
}

/// Why the other side is not a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// It speaks another protocol.
    OtherProtocol,
    /// It speaks this wire version.
    Version(u32),
    /// Its hello names ranks that do not fit.
    Ranks {
        /// Who it says it is.
        from: Peer,
        /// Who it takes this rank for.
        to: Peer,
    },
    /// Its proof is wrong.
    Key,
    /// It is the right rank, and wants no new link.
    Declined,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OtherProtocol => f.write_str("it is not an allfold rank"),
            Self::Version(theirs) => write!(
                f,
                "it speaks wire version {theirs} where this rank speaks version {WIRE_VERSION} \
                 (install the same allfold on every host)"
            ),
            Self::Ranks { from, to } => write!(f, "it is rank {} greeting rank {}", from.0, to.0),
            Self::Key => f.write_str("it holds another job's key"),
            Self::Declined => f.write_str("it has ended its link to this rank"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Awaiting {
    DiallerHello,
    Proof,
    ListenerHello,
    Verdict,
    Nothing,
}

/// One side of a handshake. Send its [`output`](Self::output), even after a refusal, and feed it
/// what arrives until it names the peer.
#[derive(Debug)]
pub struct Handshake {
    member: Member,
    awaiting: Awaiting,
    ours: Hello,
    /// What a dialler proposes.
    proposal: Option<Terms>,
    /// The dialler's hello, the listener's, and then their terms.
    transcript: Vec<u8>,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The other side's terms, once it has proved itself.
    proven: Option<Terms>,
}

impl Handshake {
    /// The side that dials `peer`.
    pub fn dial(member: Member, peer: Peer, terms: Terms, nonce: [u8; 32]) -> Self {
        let mut this = Self::listen(member, nonce);
        (this.awaiting, this.proposal) = (Awaiting::ListenerHello, Some(terms));
        this.send_hello(peer);
        this
    }

    /// The side that listens.
    pub fn listen(member: Member, nonce: [u8; 32]) -> Self {
        Self {
            member,
            awaiting: Awaiting::DiallerHello,
            ours: Hello { from: member.me, to: member.me, nonce },
            proposal: None,
            transcript: Vec::new(),
            input: Vec::new(),
            output: Vec::new(),
            proven: None,
        }
    }

    /// How many bytes complete the next message: 0 once the handshake has succeeded or failed.
    /// Frames follow the last message, so read no more than this.
    pub fn wanted(&self) -> usize {
        let len = match self.awaiting {
            Awaiting::DiallerHello | Awaiting::ListenerHello => Hello::LEN,
            Awaiting::Proof | Awaiting::Verdict => PROVEN_LEN,
            Awaiting::Nothing => 0,
        };
        len - self.input.len()
    }

    /// Takes up to [`wanted`](Self::wanted) bytes, and ignores the rest.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        self.input.extend_from_slice(&bytes[..bytes.len().min(self.wanted())]);
        let outcome = match self.awaiting {
            Awaiting::DiallerHello => self.take_dialler_hello(),
            Awaiting::ListenerHello => self.take_listener_hello(),
            Awaiting::Proof => self.take_proof(DIALLER).inspect_err(|_| {
                // A verdict that no key verifies tells the dialler why, and gives nothing away.
                self.output.extend([0; PROVEN_LEN]);
            }),
            Awaiting::Verdict => self.take_proof(LISTENER),
            Awaiting::Nothing => Ok(()),
        };
        outcome.inspect_err(|_| self.expect(Awaiting::Nothing))
    }

    /// The bytes to send. Remove those that were sent.
    pub fn output(&mut self) -> &mut Vec<u8> {
        &mut self.output
    }

    /// The other side and its terms, once it has proved itself. A listener then owes it a verdict.
    pub fn peer(&self) -> Option<(Peer, Terms)> {
        self.proven.map(|terms| (self.ours.to, terms))
    }

    /// Whether this side has dialled and proved itself, so that the listener may have accepted.
    pub fn awaits_verdict(&self) -> bool {
        self.awaiting == Awaiting::Verdict
    }

    /// Accepts a dialler that has proved itself, or with `None` tells it that the link has ended.
    pub fn give_verdict(&mut self, terms: Option<Terms>) {
        if self.proven.is_some() {
            self.send_proof(LISTENER, terms);
        }
    }

    fn send_proof(&mut self, side: &[u8], terms: Option<Terms>) {
        let terms = Terms::encode(terms);
        self.transcript.extend(terms);
        self.output.extend(terms);
        self.output.extend(self.member.key.prove(&[side, &self.transcript]));
    }

    fn expect(&mut self, next: Awaiting) {
        self.awaiting = next;
        self.input.clear();
    }

    fn send_hello(&mut self, peer: Peer) {
        self.ours.to = peer;
        let hello = self.ours.encode();
        self.transcript.extend(&hello);
        self.output.extend(hello);
    }

    // A rank of another version or number gets a hello too, so that it can say what it reached.
    fn take_dialler_hello(&mut self) -> Result<(), Refusal> {
        let Member { me, size, .. } = self.member;
        let hello = Hello::decode(&self.input);
        if let Err(Refusal::Version(_)) = hello {
            self.send_hello(me);
        }
        let Some(Hello { from, to, .. }) = hello? else { return Ok(()) };
        self.transcript.extend(&self.input);
        self.send_hello(from);
        if to != me || from == me || from.index() >= size {
            return Err(Refusal::Ranks { from, to });
        }
        self.expect(Awaiting::Proof);
        Ok(())
    }

    fn take_listener_hello(&mut self) -> Result<(), Refusal> {
        let Some(Hello { from, to, .. }) = Hello::decode(&self.input)? else { return Ok(()) };
        if (from, to) != (self.ours.to, self.ours.from) {
            return Err(Refusal::Ranks { from, to });
        }
        self.transcript.extend(&self.input);
        self.send_proof(DIALLER, self.proposal);
        self.expect(Awaiting::Verdict);
        Ok(())
    }

    fn take_proof(&mut self, side: &[u8]) -> Result<(), Refusal> {
        let Some((&terms, rest)) = self.input.split_first_chunk() else { return Ok(()) };
        let Some(proof) = rest.first_chunk() else { return Ok(()) };
        self.transcript.extend(terms);
        if !self.member.key.verify(&[side, &self.transcript], proof) {
            return Err(Refusal::Key);
        }
        self.proven = Some(Terms::decode(terms).ok_or(Refusal::Declined)?);
        self.expect(Awaiting::Nothing);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ASKED: Terms =
        Terms { purpose: Purpose::Lifeline, serial: 5, is_shunning: false, dialler_port: 40_000 };
    const GIVEN: Terms = Terms { serial: 1 << 40, is_shunning: true, dialler_port: 258, ..ASKED };

    fn member(me: u32) -> Member {
        Member { me: Peer(me), size: 2, key: JobKey([7; 32]) }
    }

    /// Runs a handshake a byte at a time, with one bit of byte number `damaged` flipped.
    fn run(damaged: usize) -> (Handshake, Handshake) {
        let mut dialler = Handshake::dial(member(0), Peer(1), ASKED, [1; 32]);
        let mut listener = Handshake::listen(member(1), [2; 32]);
        let mut position = 0;
        let mut carry = |from: &mut Handshake, to: &mut Handshake| {
            for byte in std::mem::take(from.output()) {
                let _ = to.receive(&[byte ^ u8::from(position == damaged)]);
                position += 1;
            }
        };
        for _ in 0..2 {
            carry(&mut dialler, &mut listener);
            listener.give_verdict(Some(GIVEN));
            carry(&mut listener, &mut dialler);
        }
        (dialler, listener)
    }

    #[test]
    fn both_sides_learn_their_peer() {
        let (dialler, listener) = run(usize::MAX);
        assert_eq!(
            (dialler.peer(), listener.peer()),
            (Some((Peer(1), GIVEN)), Some((Peer(0), ASKED)))
        );
    }

    #[test]
    fn every_byte_is_covered_by_a_proof() {
        let before_verdict = 2 * Hello::LEN + PROVEN_LEN;
        for damaged in 0..before_verdict + PROVEN_LEN {
            let (dialler, listener) = run(damaged);
            assert_eq!(dialler.peer(), None, "byte {damaged}");
            assert_eq!(listener.peer().is_some(), damaged >= before_verdict, "byte {damaged}");
        }
    }
}
