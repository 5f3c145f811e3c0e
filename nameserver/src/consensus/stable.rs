//! The one file that a nameserver keeps. It is small and seldom changes, so it is replaced whole.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

const NAME: &str = "controller";
const DRAFT: &str = "controller.draft";

pub trait Stable: Send + Sync + 'static {
    fn load(&self) -> io::Result<Option<Vec<u8>>>;
    /// After a crash, either these bytes or the earlier ones are there. Once it has returned, these are.
    fn save(&self, bytes: &[u8]) -> io::Result<()>;
    /// How to name it to an operator.
    fn path(&self) -> String;
}

/// A real directory, locked for as long as it is open.
pub struct Directory {
    path: PathBuf,
    lock: File,
}

impl Directory {
    pub fn create(path: &Path) -> io::Result<Self> {
        let opening = || {
            fs::create_dir_all(path)?;
            let lock = File::open(path)?;
            lock.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => {
                    io::Error::other("another process uses it; stop that one, or choose another --data-dir")
                }
                TryLockError::Error(error) => error,
            })?;
            // A synced file is still lost if the directories above it are.
            fs::canonicalize(path)?
                .ancestors()
                .take(3)
                .try_for_each(|folder| File::open(folder)?.sync_all())?;
            Ok(Self { path: path.into(), lock })
        };
        opening().map_err(|error| named("open", path, &error))
    }
}

fn named(action: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
}

impl Stable for Directory {
    fn load(&self) -> io::Result<Option<Vec<u8>>> {
        match fs::read(self.path.join(NAME)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(|error| named("read", &self.path.join(NAME), &error)),
        }
    }

    fn save(&self, bytes: &[u8]) -> io::Result<()> {
        let saving = || {
            let mut draft = File::create(self.path.join(DRAFT))?;
            draft.write_all(bytes)?;
            draft.sync_data()?;
            fs::rename(self.path.join(DRAFT), self.path.join(NAME))?;
            self.lock.sync_all()
        };
        saving().map_err(|error| named("write", &self.path.join(NAME), &error))
    }

    fn path(&self) -> String {
        self.path.join(NAME).display().to_string()
    }
}
