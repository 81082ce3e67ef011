//! Writing a file so that nobody ever sees a part of it.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// A file that could not be written. What was at its path is still there.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {source}", path.display())]
pub struct SaveError {
    /// As it was given.
    pub path: PathBuf,
    /// The system's reason.
    pub source: io::Error,
}

/// Writes `bytes` at `path`, in place of any file there. A symbolic link is followed.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), SaveError> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    write(&target, bytes, true).map_err(|source| SaveError { path: path.into(), source })
}

/// Like [`write_atomically`], but fails with `AlreadyExists` if anything is at `path`.
pub fn create_atomically(path: &Path, bytes: &[u8]) -> Result<(), SaveError> {
    write(path, bytes, false).map_err(|source| SaveError { path: path.into(), source })
}

fn write(path: &Path, bytes: &[u8], replace: bool) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    // Renaming would replace a device or a pipe rather than write to it.
    match &old {
        Some(old) if old.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        Some(old) if !old.is_file() => return Err(io::Error::other("it is not a regular file")),
        _ => {}
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    // Created plainly, so that it gets the user's usual permissions.
    let create = |path: &Path| fs::File::create_new(path);
    let mut file = tempfile::Builder::new()
        .prefix(".lowtide-")
        .make_in(folder.unwrap_or(Path::new(".")), create)?;
    file.as_file_mut().write_all(bytes)?;
    if let Some(old) = old {
        // Some file systems have no permissions to keep.
        let _ = file.as_file().set_permissions(old.permissions());
    }
    file.as_file().sync_all()?;
    let moved = if replace { file.persist(path) } else { file.persist_noclobber(path) };
    moved.map(drop).map_err(|failure| failure.error)
}
