//! Copies the ranks' output to the launcher's, whole lines at a time, each behind its label.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use crate::failure::say;

/// A longer line is passed on in pieces, so that output without newlines cannot fill the memory.
const MAX_LINE_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 64 << 10;
/// How long an interrupted launcher waits for its own reader to take the last lines.
const HURRIED_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Sink {
    Stdout,
    Stderr,
}

/// One output stream of one rank.
pub struct Source {
    pipe: File,
    label: Vec<u8>,
    sink: Sink,
    unfinished_line: Vec<u8>,
}

impl Source {
    pub fn new(pipe: impl Into<OwnedFd>, label: &str, sink: Sink) -> Self {
        Self { pipe: pipe.into().into(), label: label.into(), sink, unfinished_line: Vec::new() }
    }

    /// Reads once, and tells whether the stream is still open.
    fn pump(&mut self, buffer: &mut [u8]) -> io::Result<bool> {
        let count = self.pipe.read(buffer)?;
        self.pass_on(&buffer[..count], count == 0)?;
        Ok(count > 0)
    }

    /// Takes what the pipe holds now. A process that escaped the group may keep it open for ever.
    fn drain(&mut self) -> io::Result<()> {
        let mut rest = vec![0; rustix::io::ioctl_fionread(&self.pipe)? as usize];
        self.pipe.read_exact(&mut rest)?;
        self.pass_on(&rest, true)
    }

    fn pass_on(&mut self, bytes: &[u8], last: bool) -> io::Result<()> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.unfinished_line.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.unfinished_line.len() >= MAX_LINE_BYTES {
                self.finish_line(&mut lines);
            }
        }
        if last && !self.unfinished_line.is_empty() {
            self.finish_line(&mut lines);
        }
        match self.sink {
            Sink::Stdout => io::stdout().write_all(&lines),
            Sink::Stderr => io::stderr().write_all(&lines),
        }
    }

    fn finish_line(&mut self, lines: &mut Vec<u8>) {
        lines.extend_from_slice(&self.label);
        lines.append(&mut self.unfinished_line);
        if !lines.ends_with(b"\n") {
            lines.push(b'\n');
        }
    }
}

/// The copying thread. It is apart from the supervisor, which a slow reader must not hold up.
pub struct Relay {
    requests: Sender<Request>,
    /// An eventfd, which is readable while there are requests.
    wake: Arc<OwnedFd>,
    outcome: Receiver<io::Result<()>>,
}

enum Request {
    Add(Source),
    Say(String),
    Stop,
}

impl Relay {
    pub fn start() -> io::Result<Self> {
        let wake = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (requests, requested) = mpsc::channel();
        let (sender, outcome) = mpsc::channel();
        let woken = Arc::clone(&wake);
        std::thread::Builder::new()
            .name("relay".into())
            .spawn(move || sender.send(copy(&requested, &woken)))?;
        Ok(Self { requests, wake, outcome })
    }

    pub fn add(&self, source: Source) {
        self.request(Request::Add(source));
    }

    /// Writes a line of the launcher's own to standard error.
    pub fn say(&self, message: String) {
        self.request(Request::Say(message));
    }

    /// Passes on the last of the output, once the ranks have ended.
    pub fn finish(self, hurry: bool) -> io::Result<()> {
        self.request(Request::Stop);
        let timeout = if hurry { HURRIED_WAIT } else { Duration::MAX };
        self.outcome.recv_timeout(timeout).map_err(io::Error::other)?
    }

    fn request(&self, request: Request) {
        // If the thread has ended, `finish` gives the reason.
        let _ = self.requests.send(request);
        let _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }
}

fn copy(requests: &Receiver<Request>, wake: &OwnedFd) -> io::Result<()> {
    let mut sources: Vec<Source> = Vec::new();
    let mut buffer = vec![0; READ_BYTES];
    let mut outcome = Ok(());
    // Closing the rank's pipe shows it what it would have seen without the launcher.
    let mut close = |error: io::Error| {
        if error.kind() != io::ErrorKind::BrokenPipe {
            outcome = Err(error);
        }
    };
    loop {
        let mut pipes: Vec<_> =
            sources.iter().map(|source| PollFd::new(&source.pipe, PollFlags::IN)).collect();
        pipes.push(PollFd::new(wake, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut pipes, None))?;
        let ready: Vec<bool> = pipes.iter().map(|pipe| !pipe.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        // First, so that a rank's last words come before the launcher's word of its end.
        sources.retain_mut(|source| {
            ready.next() != Some(true) || source.pump(&mut buffer).map_err(&mut close) == Ok(true)
        });
        if ready.next() != Some(true) {
            continue;
        }
        let _ = rustix::io::read(wake, &mut [0; 8]);
        for request in requests.try_iter() {
            match request {
                Request::Add(source) => sources.push(source),
                Request::Say(message) => say(message),
                Request::Stop => {
                    sources.iter_mut().filter_map(|source| source.drain().err()).for_each(close);
                    return outcome;
                }
            }
        }
    }
}
