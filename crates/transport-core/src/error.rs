use std::fmt;
use std::sync::Arc;

/// The result of anything in allfold that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, option or variable is wrong. Nothing was sent, and the group still works.
    InvalidArgument,
    /// This machine lacks the back end, library, device or resource that was asked for.
    Unavailable,
    /// The memory asked for cannot be had.
    OutOfMemory,
    /// The ranks could not form a job.
    Startup,
    /// A rank that the call needs has ended or cannot be reached.
    PeerLost,
    /// Ranks made different calls.
    Mismatch,
    /// The call did not finish within its group's timeout.
    Deadline,
    /// A rank aborted the group.
    Aborted,
    /// A peer sent bytes that break the protocol.
    Protocol,
}

/// A failure: its kind, the ranks at fault, and a message that names the cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    blamed: Vec<usize>,
    /// `None` where they are the blamed ranks.
    culprits: Option<Vec<usize>>,
    /// The key of the group that it has failed.
    group: Option<u64>,
}

impl Error {
    /// An error that blames no rank.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.into(),
            blamed: Vec::new(),
            culprits: None,
            group: None,
        }))
    }

    /// Names the ranks at fault.
    #[doc(hidden)]
    #[must_use]
    pub fn blaming(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Arc::make_mut(&mut self.0).blamed = ranks.into_iter().collect();
        self
    }

    /// Names the ranks at fault by their numbers in the job, where those are not the group's.
    #[doc(hidden)]
    #[must_use]
    pub fn with_culprits(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.culprits = Some(ranks.into_iter().collect()).filter(|it| *it != details.blamed);
        self
    }

    /// Marks it as the failure of the group with this key.
    #[doc(hidden)]
    #[must_use]
    pub fn of_group(mut self, key: u64) -> Self {
        Arc::make_mut(&mut self.0).group = Some(key);
        self
    }

    /// Whether both report that one group has failed.
    #[doc(hidden)]
    pub fn shares_group_with(&self, other: &Self) -> bool {
        self.0.group.is_some() && self.0.group == other.0.group
    }

    /// Puts `context` and a colon before the message.
    #[doc(hidden)]
    #[must_use]
    pub fn within(mut self, context: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{context}: {}", details.message);
        self
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks at fault, numbered as in the group of the failed call. Empty if no rank is.
    pub fn blamed(&self) -> &[usize] {
        &self.0.blamed
    }

    /// The ranks where the fault began, numbered as in the whole job.
    ///
    /// They may be outside the call's group, as when a member is stuck in another group. Then
    /// [`blamed`](Self::blamed) has that member.
    pub fn culprits(&self) -> &[usize] {
        self.0.culprits.as_ref().unwrap_or(&self.0.blamed)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `main` and `unwrap` print this form, so it stays readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}
