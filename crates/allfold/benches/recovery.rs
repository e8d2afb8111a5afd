//! Kills one of eight processes that all-reduce in a loop, and times the survivors.
//!
//! `cargo bench -p allfold --bench recovery`

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use allfold::{Communicator, Op, Options};

const RANKS: usize = 8;
const ROUNDS: usize = 16;

fn now_ms() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64() * 1e3
}

fn rank() {
    let (comm, mut data) = (Communicator::from_env().unwrap(), [0f32; 1024]);
    comm.barrier().unwrap();
    println!("ready");
    let error =
        std::iter::repeat_with(|| comm.all_reduce(&mut data, Op::Sum)).find_map(Result::err);
    let named_at = now_ms();
    let survivors = comm.shrink(&Options::default()).unwrap();
    survivors.all_reduce(&mut data, Op::Sum).unwrap();
    println!("{named_at} {} {}", now_ms(), error.unwrap().blamed()[0]);
    survivors.close().unwrap();
}

/// How long the slowest survivor took to name the victim, and to finish its next all-reduce.
fn round(backend: &str, victim: usize) -> [f64; 2] {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("ALLFOLD_BACKEND", backend)]);
        command.envs(
            [("RANK", rank), ("WORLD_SIZE", RANKS), ("MASTER_PORT", port.into())]
                .map(|(name, it)| (name, it.to_string())),
        );
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        (BufReader::new(child.stdout.take().unwrap()).lines(), child)
    };
    let mut ranks = Vec::from_iter((0..RANKS).map(start));
    ranks.iter_mut().for_each(|(lines, _)| assert_eq!(lines.next().unwrap().unwrap(), "ready"));
    std::thread::sleep(Duration::from_millis(100));
    let killed_at = now_ms();
    ranks[victim].1.kill().unwrap();
    let mut slowest = [0f64; 2];
    for (rank, (mut lines, mut child)) in ranks.into_iter().enumerate() {
        if rank != victim {
            let line = lines.next().unwrap().unwrap();
            let words = Vec::from_iter(line.split(' ').map(|word| word.parse::<f64>().unwrap()));
            assert_eq!(words[2], victim as f64, "rank {rank} blamed another");
            slowest = [0, 1].map(|at| slowest[at].max(words[at] - killed_at));
        }
        child.wait().unwrap();
    }
    slowest
}

fn main() {
    if std::env::var_os("RANK").is_some() {
        return rank();
    }
    println!(
        "ms from the kill, on the slowest of {} survivors: median and worst of {ROUNDS}",
        RANKS - 1
    );
    for backend in ["shm", "tcp"] {
        let rounds = Vec::from_iter((0..ROUNDS).map(|number| round(backend, number % RANKS)));
        for (at, what) in
            ["has named the rank", "has finished its next all-reduce"].iter().enumerate()
        {
            let mut times = Vec::from_iter(rounds.iter().map(|round| round[at]));
            times.sort_by(f64::total_cmp);
            println!("{backend} {:7.1} {:7.1}  {what}", times[ROUNDS / 2], times[ROUNDS - 1]);
        }
    }
}
