use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use allfold_transport_core::JobKey;
use async_trait::async_trait;

use super::{MAX_VALUE_BYTES, Store};
use crate::startup::codec::to_hex;

/// A store in a folder that all the ranks see, with a file for each key.
///
/// The folder must exist, and serve one job at a time. Only their owner can read the files. They
/// are replaced by renaming, so the file system needs no locks.
#[derive(Debug, Clone)]
pub struct FileStore {
    folder: PathBuf,
}

impl FileStore {
    /// A store in `folder`.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    fn path(&self, key: &str) -> PathBuf {
        let escape = |byte: u8| match byte {
            _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
            _ => format!("%{byte:02x}"),
        };
        self.folder.join(key.bytes().map(escape).collect::<String>())
    }

    fn explain(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("the folder {:?}: {error}", self.folder))
    }

    fn read(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        // Besides proving that the folder exists, opening it makes NFS look for new files.
        File::open(&self.folder)?;
        let mut value = Vec::new();
        match File::open(self.path(key))
            .and_then(|file| file.take(MAX_VALUE_BYTES).read_to_end(&mut value))
        {
            Ok(_) => Ok(Some(value)),
            Err(error) => is_gone(&error).then_some(None).ok_or(error),
        }
    }
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle)
}

#[async_trait]
impl Store for FileStore {
    async fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let draft = self.folder.join(format!(".allfold-{}", to_hex(&JobKey::random().0[..8])));
        let created = File::options().write(true).create_new(true).mode(0o600).open(&draft);
        let written = created.and_then(|mut file| file.write_all(value));
        written.and_then(|()| fs::rename(&draft, self.path(key))).map_err(|error| {
            let _never_made = fs::remove_file(&draft);
            self.explain(error)
        })
    }

    async fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.read(key).map_err(|error| self.explain(error))
    }

    async fn remove(&self, key: &str) -> io::Result<()> {
        match fs::remove_file(self.path(key)) {
            Err(error) if !is_gone(&error) => Err(self.explain(error)),
            _ => Ok(()),
        }
    }
}
