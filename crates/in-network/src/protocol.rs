//! What travels between ranks and aggregators.
//!
//! Declarations and contributions go on the session's channel, stamped with their numbers from 0.
//! [`Message`]s go on the control channel.

use std::fmt;

use allfold_reduce::{DataType, Operator};
use allfold_transport_core::{Channel, Channels, Peer};
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

/// Who contributes to a call, and who gets what.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Pattern {
    /// All get the reduction. With no data, it is a barrier.
    AllReduce,
    /// The root gets the reduction.
    Reduce,
    /// Each member gets one of equal parts of the reduction, once it has sent all its data.
    ReduceScatter,
    /// The others get the root's data.
    Broadcast,
}

impl Pattern {
    /// In the order of their discriminants.
    pub const ALL: [Self; 4] =
        [Self::AllReduce, Self::Reduce, Self::ReduceScatter, Self::Broadcast];

    /// How much a member that gets anything gets of a call with contributions of `bytes`.
    pub fn result_bytes(self, bytes: usize, members: usize) -> usize {
        if self == Self::ReduceScatter { bytes / members } else { bytes }
    }
}

/// The frame that starts a call. Nothing is combined until all members have sent the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct CallHeader {
    /// What the results are stamped with. It differs between calls that differ in anything.
    pub stamp: u64,
    /// The length of one contribution.
    pub bytes: u64,
    /// A member's number.
    pub root: u32,
    /// What the reduction is divided by, or 0.
    pub divisor: u32,
    /// A [`Pattern`], a [`DataType`] and an [`Operator`], by their discriminants.
    pub codes: [u8; 8],
}

impl CallHeader {
    /// The value of `codes`.
    pub fn codes(pattern: Pattern, data_type: DataType, operator: Operator) -> [u8; 8] {
        [pattern as u8, data_type as u8, operator as u8, 0, 0, 0, 0, 0]
    }
}

/// What all members of a session give alike.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Params {
    /// Names the session's channels.
    pub key: u64,
    /// The same for all sessions of one group, which share its quotas.
    pub group: u64,
    /// How many members there are.
    pub members: u32,
    /// The length of each frame of a contribution or a result, except the last.
    pub frame_bytes: u32,
    /// As in [`Channels::open`].
    pub frames: u32,
}

impl Params {
    /// Opens the session's channel to `peer`.
    pub fn open(&self, channels: &mut Channels, peer: Peer) -> Channel {
        channels.open(self.key, peer, self.frames as usize, self.frame_bytes as usize)
    }
}

/// Why a group does not get a tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u8)]
pub enum Refusal {
    /// Other groups hold the streaming trees.
    StreamingTaken,
    /// There never are any.
    NoStreaming,
    /// Other groups hold the low-latency trees.
    GroupQuota,
    /// The session's frames would not fit.
    Memory,
    /// The session has not formed in time.
    NoAnswer,
    /// A reducer has failed to join its tree.
    NoTree,
    /// A reducer has failed before that.
    NoReducer,
    /// An aggregator cannot reach its parent.
    NoParent,
    /// The rank cannot reach its aggregator.
    Unreachable,
    /// The rank has none.
    NoAggregator,
    /// The rank lacks its aggregator's token.
    WrongToken,
    /// The rank was built without the `in-network` feature.
    NotBuilt,
}

impl Refusal {
    /// In the order of their discriminants. Of several, a later one is nearer the cause.
    pub const ALL: [Self; 12] = [
        Self::StreamingTaken,
        Self::NoStreaming,
        Self::GroupQuota,
        Self::Memory,
        Self::NoAnswer,
        Self::NoTree,
        Self::NoReducer,
        Self::NoParent,
        Self::Unreachable,
        Self::NoAggregator,
        Self::WrongToken,
        Self::NotBuilt,
    ];
}

/// Goes on from "the aggregator of rank 3".
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::StreamingTaken => "has given its streaming trees to other groups",
            Self::NoStreaming => "has no streaming tree",
            Self::GroupQuota => "serves as many groups as it may",
            Self::Memory => "has no memory left for the group",
            Self::NoAnswer => "has not answered, or is not in one tree with those of the others",
            Self::NoTree => "is a plugin that could not join a tree",
            Self::NoReducer => "is a plugin that could not be started",
            Self::NoParent => "cannot reach its parent, or has another token than it",
            Self::Unreachable => "cannot be reached",
            Self::NoAggregator => "has not been named, or the fabric has no switch",
            Self::NotBuilt => "cannot be used without allfold's cargo feature `in-network`",
            Self::WrongToken => {
                "has another token than that rank. Set the same ALLFOLD_AGGREGATOR_TOKEN for the \
                 aggregator and its jobs"
            }
        })
    }
}

/// What a group may offload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The longest call of the low-latency tree.
    pub low_latency_bytes: u64,
    /// Why longer calls may not be offloaded, if so.
    pub no_streaming: Option<Refusal>,
    /// A bit for each [`DataType`] that can be reduced, by its discriminant.
    pub data_types: u16,
    /// The same for each [`Operator`].
    pub operators: u16,
    /// Whether calls with a root can be offloaded.
    pub has_roots: bool,
}

const _: () = assert!(DataType::ALL.len() <= u16::BITS as usize);

impl Grant {
    /// Every call.
    pub const UNLIMITED: Self = Self {
        low_latency_bytes: u64::MAX,
        no_streaming: None,
        data_types: !0,
        operators: !0,
        has_roots: true,
    };

    /// What both allow.
    pub fn and(self, other: Self) -> Self {
        Self {
            low_latency_bytes: self.low_latency_bytes.min(other.low_latency_bytes),
            no_streaming: self.no_streaming.or(other.no_streaming),
            data_types: self.data_types & other.data_types,
            operators: self.operators & other.operators,
            has_roots: self.has_roots && other.has_roots,
        }
    }

    /// The same, for these types and operators.
    pub fn only(
        self,
        data_types: impl IntoIterator<Item = DataType>,
        operators: impl IntoIterator<Item = Operator>,
    ) -> Self {
        Self {
            data_types: data_types.into_iter().fold(0, |bits, it| bits | 1 << it as u8),
            operators: operators.into_iter().fold(0, |bits, it| bits | 1 << it as u8),
            ..self
        }
    }

    /// Whether a call this long has a tree.
    pub fn carries(&self, bytes: usize) -> bool {
        self.no_streaming.is_none() || bytes as u64 <= self.low_latency_bytes
    }

    /// Whether it can reduce so.
    pub fn reduces(&self, data_type: DataType, operator: Operator) -> bool {
        self.data_types >> data_type as u8 & self.operators >> operator as u8 & 1 == 1
    }
}

/// The member that holds a session up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Awaited {
    /// Its number in the job.
    pub rank: u32,
    /// It has left the session, and all that it sent has been read.
    pub has_left: bool,
    /// A reducer cannot tell, and names the next member. That one may be waiting too.
    pub is_guess: bool,
}

/// What a reducer needs to know of each member.
pub type Handle = [u64; 16];

/// A message on the control channel, about the session with some key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// Upwards: a rank is a member.
    Join {
        /// Of which session.
        params: Params,
        /// Its number there, which sets the order of additions.
        member: u32,
        /// Its number in the job.
        rank: u32,
        /// An aggregator has passed this on.
        is_relayed: bool,
    },
    /// Downwards from a reducer, before its join reply: what the other members must be told.
    Handle(u64, Handle),
    /// The answer, for each member in order: its number in the job, and its handle.
    PeerHandle(u64, u32, Handle),
    /// Downwards, once all have joined.
    JoinReply(u64, Result<Grant, Refusal>),
    /// Upwards: the group has no use for a streaming tree, since not all its ranks got one.
    ReleaseTree(u64),
    /// Both ways: the group has failed on this rank of the job, so the session is dropped at once.
    Abort(u64, u32),
    /// Both ways: the session cannot go on, for this reason.
    Broken(u64, String),
    /// Whom does the session wait for?
    Ask(u64),
    /// The answer.
    Awaits(u64, Option<Awaited>),
}

impl Message {
    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("a message has no part that cannot be written")
    }

    /// `None` if the bytes are malformed.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }

    /// The key of its session.
    pub fn key(&self) -> u64 {
        match *self {
            Self::Join { params, .. } => params.key,
            Self::Handle(key, _)
            | Self::PeerHandle(key, ..)
            | Self::JoinReply(key, _)
            | Self::ReleaseTree(key)
            | Self::Abort(key, _)
            | Self::Broken(key, _)
            | Self::Ask(key)
            | Self::Awaits(key, _) => key,
        }
    }
}
