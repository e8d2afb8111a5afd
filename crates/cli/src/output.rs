//! What commands write: lines of JSON, and files that are replaced whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::Value;
use tempfile::Builder;

use crate::failure::{Failure, Result};

/// An object whose keys stay in the order given.
pub fn json_line(fields: &[(&str, Value)]) -> String {
    let fields = Vec::from_iter(fields.iter().map(|(key, value)| format!("\"{key}\":{value}")));
    format!("{{{}}}\n", fields.join(","))
}

/// Finds out before the work whether its result can be saved. Changes nothing.
pub fn check(path: &Path) -> Result {
    let writable = match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) if path.is_file() || path.is_dir() => {
            File::options().write(true).open(path).map(drop)
        }
        // Opening a pipe and closing it again would end its reader.
        Err(_) if path.exists() => Ok(()),
        Err(error) => Err(error),
    };
    writable.map_err(|error| Failure::Usage(format!("cannot write {}: {error}", path.display())))
}

/// If this fails, a file that was at `path` is as it was.
pub fn save(path: &Path, contents: &[u8]) -> Result {
    replace(path, contents).map_err(Failure::cannot(format_args!("write {}", path.display())))
}

fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return fs::write(path, contents);
    }
    // A link stays one.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let permissions = old.map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let mut new =
        Builder::new().permissions(permissions).tempfile_in(path.parent().unwrap_or(&path))?;
    new.write_all(contents)?;
    new.as_file().sync_all()?;
    new.persist(&path).map(drop).map_err(|failed| failed.error)
}
