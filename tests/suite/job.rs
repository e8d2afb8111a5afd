//! A job of real processes that a test watches, talks to and signals.
//!
//! Each rank is the current test, run again. [`supervise`] tells the two roles apart.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};

use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};

use crate::harness::{TIMEOUT, is_full};

/// Sets a rank's words to its supervisor apart from what else it prints.
const MARK: &str = "the rank says: ";
const FINISHED: &str = "finished";
const IS_RANK: &str = "TEST_IS_RANK";

/// Runs `supervisor` in the test's own process, and `rank_code` in each rank that it starts.
pub fn supervise(rank_code: impl FnOnce(), supervisor: impl FnOnce()) {
    if std::env::var_os(IS_RANK).is_none() {
        return supervisor();
    }
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    rank_code();
    say(FINISHED);
}

/// In a rank: gives the supervisor one line to [`hear`](Job::hear).
pub fn say(words: impl Display) {
    println!("{MARK}{words}");
}

/// In a rank: waits for what the supervisor has to [`tell`](Job::tell).
pub fn listen() -> String {
    std::io::stdin().lines().next().expect("the supervisor has gone").unwrap()
}

/// Makes `command`, which runs this program, rank `rank` of a job that meets at `master`.
pub fn as_rank(mut command: Command, rank: usize, size: usize, master: (&str, u16)) -> Command {
    let test = std::thread::current().name().unwrap().to_owned();
    command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(IS_RANK, "1");
    command.envs([("RANK", rank.to_string()), ("WORLD_SIZE", size.to_string())]);
    command.envs([("MASTER_ADDR", master.0), ("MASTER_PORT", &master.1.to_string())]);
    // Without one, a rank would keep a secret in the home of whoever runs the tests.
    command.env("ALLFOLD_TOKEN", "test");
    command
}

/// A port of the loopback interface on which nothing listens. It is left in TIME_WAIT, so the
/// kernel gives it to no other test, but a listener may ask for it.
pub fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let _closes_last = TcpStream::connect(address).unwrap();
    drop(listener.accept().unwrap());
    address.port()
}

/// Dropping it kills the ranks that are left.
pub struct Job(Vec<(Child, Receiver<String>)>);

impl Job {
    /// Starts a rank for each command.
    pub fn start(commands: impl IntoIterator<Item = Command>) -> Self {
        let mut job = Self(Vec::new());
        commands.into_iter().for_each(|command| job.add(command));
        job
    }

    /// Starts `size` ranks on this host, with these variables set.
    pub fn local(size: usize, variables: &[(&str, &str)]) -> Self {
        let port = free_port();
        Self::start((0..size).map(|rank| {
            let mut command = Self::local_rank(rank, size, port);
            command.envs(variables.iter().copied());
            command
        }))
    }

    /// The command for one rank of a job on this host.
    pub fn local_rank(rank: usize, size: usize, port: u16) -> Command {
        as_rank(Command::new(std::env::current_exe().unwrap()), rank, size, ("127.0.0.1", port))
    }

    /// Starts one more process, which gets the next number here whatever its rank.
    pub fn add(&mut self, mut command: Command) {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, words)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                match line.split_once(MARK) {
                    Some((_, words)) => drop(sender.send(words.to_owned())),
                    None => println!("  | {line}"),
                }
            }
        });
        self.0.push((child, words));
    }

    /// The next thing that `rank` has to [`say`].
    #[track_caller]
    pub fn hear(&self, rank: usize) -> String {
        match self.0[rank].1.recv_timeout(if is_full() { 30 * TIMEOUT } else { 4 * TIMEOUT }) {
            Ok(words) => words,
            Err(RecvTimeoutError::Timeout) => panic!("rank {rank} hangs"),
            Err(RecvTimeoutError::Disconnected) => panic!("rank {rank} ended early"),
        }
    }

    /// Waits for each of `ranks` to say `words`.
    #[track_caller]
    pub fn expect(&self, ranks: impl IntoIterator<Item = usize>, words: &str) {
        for rank in ranks {
            assert_eq!(self.hear(rank), words, "rank {rank}");
        }
    }

    /// Answers a [`listen`] on each of `ranks`.
    pub fn tell(&self, ranks: impl IntoIterator<Item = usize>, words: impl Display) {
        for rank in ranks {
            writeln!(self.0[rank].0.stdin.as_ref().unwrap(), "{words}").unwrap();
        }
    }

    /// After a `STOP`, waits until all the rank's threads have stopped.
    pub fn signal(&self, rank: usize, signal: Signal) {
        let pid = Pid::from_child(&self.0[rank].0);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        }
    }

    /// Waits for `rank` to end.
    pub fn wait(&mut self, rank: usize) -> ExitStatus {
        self.0[rank].0.wait().unwrap()
    }

    /// Requires that each of `ranks` reaches the end of its code with nothing more to say.
    #[track_caller]
    pub fn finish(mut self, ranks: impl IntoIterator<Item = usize>) {
        for rank in ranks {
            self.expect([rank], FINISHED);
            assert!(self.wait(rank).success(), "rank {rank}");
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for (child, _) in &mut self.0 {
            child.kill().ok();
            child.wait().ok();
        }
    }
}
