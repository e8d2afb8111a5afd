//! The processes of a job: starting one, and finding out what has become of them.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};
use rustix::rand::{GetRandomFlags, getrandom};
use signal_hook::low_level::signal_name;

use super::group::Group;
use super::relay::{Relay, Sink, Source};
use crate::failure::{Failure, Result};

const NEWCOMER: &str = "ALLFOLD_NEWCOMER";
/// Names the abstract socket to which a newcomer sends a datagram once it has joined.
const NOTIFY_SOCKET: &str = "ALLFOLD_NOTIFY_SOCKET";

/// The ranks that have been started, and have not been reaped.
pub struct Ranks<'a> {
    command: &'a mut Command,
    size: usize,
    group: &'a Group,
    relay: &'a Relay,
    running: Vec<Rank>,
}

impl<'a> Ranks<'a> {
    pub fn start(
        command: &'a mut Command,
        size: usize,
        group: &'a Group,
        relay: &'a Relay,
    ) -> Result<Self> {
        group.add(command);
        // This launcher may itself run in a replacement.
        command.env_remove(NEWCOMER).env_remove(NOTIFY_SOCKET);
        let mut ranks = Self { command, size, group, relay, running: Vec::new() };
        (0..size).try_for_each(|number| ranks.spawn(number, None).map(drop))?;
        Ok(ranks)
    }

    /// Starts a newcomer in the place of a rank that has failed, and gives its pid.
    pub fn replace(&mut self, number: usize) -> Result<u32> {
        let (name, socket) = notify_socket().map_err(Failure::cannot("make a socket"))?;
        self.command.env(NEWCOMER, "1").env(NOTIFY_SOCKET, name);
        self.spawn(number, Some(socket))
    }

    fn spawn(&mut self, number: usize, unadmitted: Option<UnixDatagram>) -> Result<u32> {
        let program = self.command.get_program().to_owned();
        // Outside the foreground process group, reading a terminal would stop the rank.
        let reads_input = number == 0 && !io::stdin().is_terminal();
        let mut child = self
            .command
            .env("RANK", number.to_string())
            .env("LOCAL_RANK", number.to_string())
            .stdin(if reads_input { Stdio::inherit() } else { Stdio::null() })
            .spawn()
            .map_err(Failure::cannot(format_args!("start {}", program.display())))?;
        let label = format!("[{number:>width$}] ", width = (self.size - 1).to_string().len());
        let stdout = child.stdout.take().map(|pipe| Source::new(pipe, &label, Sink::Stdout));
        let stderr = child.stderr.take().map(|pipe| Source::new(pipe, &label, Sink::Stderr));
        stdout.into_iter().chain(stderr).for_each(|source| self.relay.add(source));
        let pid = child.id();
        self.running.push(Rank { name: Name { number, pid }, child, unadmitted });
        Ok(pid)
    }

    /// Removes the ranks that have ended.
    pub fn reap(&mut self) -> Vec<Exit> {
        let mut exits = Vec::new();
        self.running.retain_mut(|rank| {
            let Ok(Some(status)) = rank.child.try_wait() else { return true };
            exits.push(Exit { name: rank.name, status });
            false
        });
        exits
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn states(&mut self) -> impl Iterator<Item = (Name, State)> {
        self.running.iter_mut().map(|rank| (rank.name, rank.state()))
    }

    pub fn signal(&self, signal: Signal) {
        self.group.signal(signal, self.running.iter().map(|rank| &rank.child));
    }

    /// Writes a line to standard error, without waiting for its reader.
    pub fn say(&self, message: String) {
        self.relay.say(message);
    }
}

/// An abstract socket leaves no file behind, however the launcher ends.
fn notify_socket() -> io::Result<(String, UnixDatagram)> {
    let name = format!("allfold-{}", random_text()?);
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    socket.set_nonblocking(true)?;
    Ok((name, socket))
}

pub fn random_text() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

struct Rank {
    name: Name,
    child: Child,
    /// A replacement's socket, until it has said that it joined.
    unadmitted: Option<UnixDatagram>,
}

impl Rank {
    fn state(&mut self) -> State {
        self.unadmitted.take_if(|socket| socket.recv(&mut [0]).is_ok());
        let only_look = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        match waitid(WaitId::Pid(Pid::from_child(&self.child)), only_look) {
            _ if self.unadmitted.is_some() => State::Unadmitted,
            Ok(Some(_)) => State::Stopped,
            _ => State::Working,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Working,
    /// By SIGSTOP or the like.
    Stopped,
    /// A replacement that has not joined the others.
    Unadmitted,
}

#[derive(Clone, Copy)]
pub struct Name {
    pub number: usize,
    pid: u32,
}

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} (pid {})", self.number, self.pid)
    }
}

#[derive(Clone, Copy)]
pub struct Exit {
    pub name: Name,
    pub status: ExitStatus,
}

impl Exit {
    /// What follows "it".
    pub fn describe(&self) -> String {
        match (self.status.code(), self.status.signal().and_then(signal_name)) {
            (Some(code), _) => format!("exited with status {code}"),
            (None, Some(name)) => format!("was killed by {name}"),
            (None, None) => format!("ended with {}", self.status),
        }
    }
}
