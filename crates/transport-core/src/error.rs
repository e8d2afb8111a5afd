//! The one error type of allfold.

use std::fmt;
use std::panic::AssertUnwindSafe;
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

/// The call that an [`Error`] ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedCall {
    /// The rank that made it, numbered as in its group.
    pub rank: usize,
    /// The name of that group or heap.
    pub group: String,
    /// The call, such as `all_reduce` or `send to rank 2 with tag 7`.
    pub name: String,
    /// A collective's place among those of its group, from 1. Other calls have no number, and
    /// neither has one that was refused before it started.
    pub number: Option<u64>,
}

/// A cause that no rank is blamed for. Only the rank that finds it knows it as more than text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// An aggregator was lost, late or wrong.
    Aggregator,
}

/// A failure: its kind, its call, the ranks at fault, and a message that names the cause.
///
/// The message is complete by itself. Where the operating system or a library failed on this rank,
/// [`source`](std::error::Error::source) also gives that error, such as an [`std::io::Error`].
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
    call: Option<FailedCall>,
    reason: Option<Reason>,
    /// The kind of the first failure, if this one has followed from another.
    root_kind: Option<ErrorKind>,
    source: Option<Source>,
}

#[derive(Clone)]
struct Source(Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>);

// The messages are compared, and they tell of the source.
impl PartialEq for Source {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Source {}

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
            call: None,
            reason: None,
            root_kind: None,
            source: None,
        }))
    }

    /// An error that says `{context}: {source}`, and keeps `source`.
    #[doc(hidden)]
    #[cold]
    pub fn from_source(
        kind: ErrorKind,
        context: impl fmt::Display,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Self::new(kind, format!("{context}: {source}")).with_source(source)
    }

    /// Keeps the error of the system or library that the message tells of.
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        let source = Source(Arc::new(AssertUnwindSafe(Box::new(source))));
        Arc::make_mut(&mut self.0).source = Some(source);
        self
    }

    /// Says which call it has ended, in place of any that it named.
    #[doc(hidden)]
    #[must_use]
    pub fn in_call(mut self, rank: usize, group: &str, name: String, number: Option<u64>) -> Self {
        let call = FailedCall { rank, group: group.to_owned(), name, number };
        Arc::make_mut(&mut self.0).call = Some(call);
        self
    }

    #[doc(hidden)]
    #[must_use]
    pub fn with_reason(mut self, reason: Reason) -> Self {
        Arc::make_mut(&mut self.0).reason = Some(reason);
        self
    }

    #[doc(hidden)]
    pub fn reason(&self) -> Option<Reason> {
        self.0.reason
    }

    /// Says that it has followed from a failure of this kind.
    #[doc(hidden)]
    #[must_use]
    pub fn rooted_in(mut self, kind: ErrorKind) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.root_kind = Some(kind).filter(|&kind| kind != details.kind);
        self
    }

    /// What the [`culprits`](Self::culprits) did: the kind of the failure that began it all.
    #[doc(hidden)]
    pub fn root_kind(&self) -> ErrorKind {
        self.0.root_kind.unwrap_or(self.0.kind)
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

    /// The call that it ended. `None` for an error of start-up, or of anything else that is no call
    /// on a group or heap.
    pub fn call(&self) -> Option<&FailedCall> {
        self.0.call.as_ref()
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

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.0.source.as_ref()?.0.0)
    }
}
