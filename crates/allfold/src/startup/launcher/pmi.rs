//! A client of PMI-1: lines of `name=value` words, each request with one answer.

use std::fs::File;
use std::io::{self, Read};
use std::net::TcpStream;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use allfold_transport_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendFlags, send};

use super::{at_exit, barrier_timed_out, next_key};
use crate::options::Environment;
use crate::startup::codec::{from_hex, to_hex};
use crate::startup::failure;
use crate::startup::job::{both, parse_count};

const MAX_LINE_BYTES: usize = 4096;
const ANSWER_PATIENCE: Duration = Duration::from_secs(30);
const GOODBYE_PATIENCE: Duration = Duration::from_secs(2);

/// A launcher gives each process one connection, for all its life.
static CLIENT: Mutex<Option<Client>> = Mutex::new(None);

/// How the launcher is reached.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Channel {
    Inherited(usize),
    Port { address: String, id: usize },
}

impl Channel {
    pub(crate) fn find(environment: &Environment) -> Result<Option<Self>> {
        if let Some(descriptor) = environment.parse("PMI_FD", parse_count)? {
            return Ok(Some(Self::Inherited(descriptor)));
        }
        if !environment.has("PMI_ID") {
            return Ok(None);
        }
        let text = |text: &str| Ok(text.to_owned());
        let port = both(environment, ("PMI_PORT", text), ("PMI_ID", parse_count))?;
        Ok(port.map(|(address, id)| Self::Port { address, id }))
    }

    /// With a port in place of a descriptor, the rank and the size are in no variable.
    pub(super) fn ask_rank_and_size(&self) -> Result<Option<(usize, usize)>> {
        self.with_client(|client| Ok(client.rank_and_size))
    }

    fn with_client<T>(&self, work: impl FnOnce(&mut Client) -> Result<T>) -> Result<T> {
        let mut client = CLIENT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if client.is_none() {
            *client = Some(Client::connect(self).map_err(unusable)?);
            at_exit(say_goodbye);
        }
        work(client.as_mut().expect("it has just been connected"))
    }
}

/// Gives every rank the `value` that one of them has. It blocks until all have called.
pub(crate) fn broadcast(
    channel: &Channel,
    value: Option<&[u8]>,
    deadline: Instant,
) -> Result<Vec<u8>> {
    channel.with_client(|client| {
        let space = client.ask("cmd=get_my_kvsname").and_then(|line| field(&line, "kvsname"));
        let place = format!("kvsname={} key={}", space.map_err(unusable)?, next_key());
        if let Some(value) = value {
            client.ask(&format!("cmd=put {place} value={}", to_hex(value))).map_err(unusable)?;
        }
        let patience = deadline.saturating_duration_since(Instant::now());
        client.ask_within("cmd=barrier_in", patience).map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => barrier_timed_out(patience),
            _ => unusable(error),
        })?;
        let value = client.ask(&format!("cmd=get {place}")).and_then(|line| field(&line, "value"));
        from_hex(&value.map_err(unusable)?).ok_or_else(|| unusable("it changed a value"))
    })
}

fn unusable(cause: impl std::fmt::Display) -> Error {
    failure(format!(
        "cannot use the launcher's PMI service: {cause}. \
         Set MASTER_ADDR and MASTER_PORT to start without it."
    ))
}

extern "C" fn say_goodbye() {
    // A forked child shares the connection, and must not end it.
    if let Ok(mut client) = CLIENT.try_lock()
        && let Some(mut client) = client.take().filter(|it| it.pid == std::process::id())
    {
        let _mpi_has_said_it = client.ask_within("cmd=finalize", GOODBYE_PATIENCE);
    }
}

struct Client {
    socket: File,
    pid: u32,
    rank_and_size: Option<(usize, usize)>,
    /// A request went unanswered, so the next line may not be the next request's.
    is_out_of_step: bool,
}

impl Client {
    fn connect(channel: &Channel) -> io::Result<Self> {
        let socket = match channel {
            Channel::Inherited(descriptor) => inherit(*descriptor)?,
            Channel::Port { address, .. } => OwnedFd::from(TcpStream::connect(address)?).into(),
        };
        let pid = std::process::id();
        let mut client = Self { socket, pid, rank_and_size: None, is_out_of_step: false };
        if let Channel::Port { id, .. } = channel {
            client.ask(&format!("cmd=initack pmiid={id}"))?;
            let deadline = Instant::now() + ANSWER_PATIENCE;
            let mut setting =
                |name| field(&client.read_line(deadline)?, name)?.parse().map_err(io::Error::other);
            let (size, rank, _) = (setting("size")?, setting("rank")?, setting("debug")?);
            client.rank_and_size = Some((rank, size));
        }
        client.ask("cmd=init pmi_version=1 pmi_subversion=1").map_err(|error| {
            let hint = "srun answers only a task's first client, which may be an MPI library";
            io::Error::other(format!("its greeting failed ({error}); {hint}"))
        })?;
        Ok(client)
    }

    fn ask(&mut self, request: &str) -> io::Result<String> {
        self.ask_within(request, ANSWER_PATIENCE)
    }

    fn ask_within(&mut self, request: &str, patience: Duration) -> io::Result<String> {
        if std::mem::replace(&mut self.is_out_of_step, true) {
            return Err(io::Error::other("an earlier start-up got no answer from it"));
        }
        let line = format!("{request}\n");
        let mut unsent = line.as_bytes();
        while !unsent.is_empty() {
            unsent = &unsent[retry_on_intr(|| send(&self.socket, unsent, SendFlags::NOSIGNAL))?..];
        }
        let answer = self.read_line(Instant::now() + patience)?;
        self.is_out_of_step = false;
        match field(&answer, "rc") {
            Ok(code) if code != "0" => Err(io::Error::other(format!("it answered {answer:?}"))),
            _ => Ok(answer),
        }
    }

    /// Reads byte by byte and sets no option on the socket, which an MPI library may share.
    fn read_line(&mut self, deadline: Instant) -> io::Result<String> {
        let mut line = Vec::new();
        while line.len() < MAX_LINE_BYTES {
            let left = deadline.saturating_duration_since(Instant::now());
            let left = Timespec::try_from(left).map_err(io::Error::other)?;
            match poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&left)) {
                Err(Errno::INTR) => continue,
                Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
                ready => ready?,
            };
            let mut byte = [0];
            self.socket.read_exact(&mut byte)?;
            if byte == *b"\n" {
                return String::from_utf8(line).map_err(io::Error::other);
            }
            line.extend(byte);
        }
        Err(io::Error::other("its answer is too long"))
    }
}

/// A copy of the descriptor, which stays ours when an MPI library closes the original.
fn inherit(descriptor: usize) -> io::Result<File> {
    let kind = std::fs::metadata(format!("/proc/self/fd/{descriptor}")).map(|it| it.file_type());
    if !kind.is_ok_and(|kind| kind.is_socket()) {
        return Err(io::Error::other(format!(
            "PMI_FD={descriptor} is no open socket; a wrapper or MPI_Finalize may have closed it"
        )));
    }
    // SAFETY: the launcher opened this descriptor for the process, it has just been seen open, and
    // it is borrowed only to be copied.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor as i32) }.try_clone_to_owned()?.into())
}

fn field(line: &str, name: &str) -> io::Result<String> {
    let value = line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value.map(str::to_owned).ok_or_else(|| io::Error::other(format!("it answered {line:?}")))
}
