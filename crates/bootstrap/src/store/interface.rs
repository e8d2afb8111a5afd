//! What a key-value store must do for a job to start through it.

use std::sync::Arc;
use std::{fmt, io};

use async_trait::async_trait;

/// It may be any store that all the ranks can reach, such as a framework's own.
///
/// Start-up's keys begin with `allfold/` and the group's name. Rank 0 sets one or two to its
/// addresses and a fresh secret, the others poll them, and rank 0 removes them before its start-up
/// returns. Whoever can read or write them is trusted as a rank, unless the job has a
/// [token](crate::Options::token). A job keeps its store, and uses it in the same way when it grows.
///
/// The methods run in a tokio 1 runtime on a thread of their own, which they may block. Their futures
/// may be dropped, and an error fails this rank's start-up. Any method that a later version adds will
/// have a default.
#[async_trait]
pub trait Store: Send + Sync {
    /// Gives `key` a value of under 1 KiB, in place of any that it had.
    async fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The value of `key` now. It does not wait for one.
    async fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;

    /// Forgets `key`. By default this sets an empty value, which counts as none.
    async fn remove(&self, key: &str) -> io::Result<()> {
        self.set(key, &[]).await
    }
}

/// The user's store, in a form that options can print.
#[derive(Clone)]
pub(crate) struct SharedStore(pub(crate) Arc<dyn Store>);

impl fmt::Debug for SharedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Store(..)")
    }
}
