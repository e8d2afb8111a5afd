//! The user's settings.

use std::time::Duration;

/// Overrides of what the back end would choose.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VerbsConfig {
    /// The ports to use, such as `mlx5_0:1,mlx5_1`. A device alone means all its active ports.
    /// A rank's first port talks to its peers' first, its second to their second, and so on.
    pub ports: Option<String>,
    /// The index of the GID to use on every port.
    pub gid_index: Option<u8>,
    /// The path MTU in bytes: 256, 512, 1024, 2048 or 4096.
    pub mtu: Option<u32>,
    /// Splits transfers at this many bytes, if that is below the port's limit. At least 256.
    pub max_message_bytes: Option<usize>,
    /// How long a packet may go unanswered before it is sent again: about a second unless set.
    /// A rail counts as down after seven tries.
    pub ack_timeout: Option<Duration>,
}
