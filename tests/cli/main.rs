//! The client commands of the real binary. Set `APOGEE_TEST_NAMESERVER` to run `portable` on another cluster.

mod faults;
mod portable;
#[path = "../support/mod.rs"]
mod support;

use std::fs::{self, File};
use std::process::{Child, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{apogee, wait_for};

/// A command that is running, with its streams in files. Dropping it kills it.
struct Running {
    child: Child,
    home: TempDir,
}

struct Finished {
    code: Option<i32>,
    stdout: Vec<u8>,
    stderr: String,
}

/// Runs commands, given as words between spaces, against one cluster.
#[derive(Clone, Copy)]
struct Shell<'a>(&'a str);

impl Shell<'_> {
    fn start(self, command: &str, input: &[u8], stdout: Option<Stdio>) -> Running {
        let home = tempfile::tempdir().unwrap();
        let file = |name| File::create(home.path().join(name)).unwrap();
        fs::write(home.path().join("stdin"), input).unwrap();
        let child = (apogee().args(command.split(' ')).env("NAMESRV_ADDR", self.0))
            .stdin(File::open(home.path().join("stdin")).unwrap())
            .stdout(stdout.unwrap_or(file("stdout").into()))
            .stderr(file("stderr"))
            .spawn();
        Running { child: child.unwrap(), home }
    }

    fn pipe(self, input: &[u8], command: &str) -> Finished {
        self.start(command, input, None).finish()
    }

    #[track_caller]
    fn text(self, command: &str) -> String {
        self.pipe(b"", command).text()
    }

    /// Each line that the command prints with `--json`.
    #[track_caller]
    fn json(self, command: &str) -> Vec<Value> {
        self.text(&format!("{command} --json"))
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    #[track_caller]
    fn fails(self, command: &str, saying: &str) {
        self.pipe(b"", command).failed(saying);
    }
}

impl Running {
    fn read(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.home.path().join(stream)).unwrap()).into()
    }

    fn finish(mut self) -> Finished {
        let status = wait_for("the command to exit", || self.child.try_wait().unwrap());
        let stdout = fs::read(self.home.path().join("stdout")).unwrap();
        Finished { code: status.code(), stdout, stderr: self.read("stderr") }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Finished {
    #[track_caller]
    fn text(self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        String::from_utf8(self.stdout).unwrap()
    }

    #[track_caller]
    fn failed(&self, saying: &str) {
        assert!(
            matches!(self.code, Some(1 | 2)) && self.stderr.contains(saying),
            "{:?}: {}",
            self.code,
            self.stderr
        );
    }
}
