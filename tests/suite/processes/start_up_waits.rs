//! A start-up ends at its deadline whatever it waits for, and sooner if it is cancelled.

use std::net::{TcpListener, UdpSocket};
use std::sync::Arc;
use std::{fs, io, thread};

use allfold::{Communicator, FileStore, Offload, Options, Store, async_trait};
use futures_lite::future::block_on;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::tempdir;

use super::{SECOND, reduce};
use crate::harness::options;
use crate::hosts::Hosts;
use crate::job::{Job, free_port, say, supervise};

fn hasty() -> Options {
    options().timeout(SECOND / 5)
}

#[track_caller]
fn assert_fails(options: Options, cause: &str) {
    let error = Communicator::join(&options).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn a_dropped_join_is_retried_while_the_other_ranks_wait() {
    let (folder, options) = (tempdir().unwrap(), options().interface("lo").token("secret"));
    let at_address = options.clone().address(format!("127.0.0.1:{}", free_port()));
    for place in [at_address, options.store(Arc::new(FileStore::new(folder.path())))] {
        let join = |rank| Communicator::join_async(&place.clone().rank(rank, 3));
        let mut waiting = [0, 1].map(|rank| Some(join(rank)));
        // The pauses meet a start-up at its different stages.
        for pause in [0, 1, 3, 10, 100] {
            for rank in [1, 0] {
                thread::sleep(pause * SECOND / 1000);
                waiting[rank] = None;
                waiting[rank] = Some(join(rank));
            }
        }
        thread::scope(|scope| {
            for joining in waiting.into_iter().flatten().chain([join(2)]) {
                scope.spawn(move || reduce(&block_on(joining).unwrap(), 10).unwrap());
            }
        });
    }
}

#[test]
fn a_dropped_join_leaves_no_thread_descriptor_or_file() {
    let rank_code = || {
        let folder = tempdir().unwrap();
        let held = || {
            let folders = ["/proc/self/task".as_ref(), "/proc/self/fd".as_ref(), folder.path()];
            folders.map(|it| fs::read_dir(it).unwrap().count())
        };
        let before = held();
        // Its timeout is beyond the test's own.
        let options = Options::default().interface("lo").rank(0, 2);
        let joining =
            Communicator::join_async(&options.store(Arc::new(FileStore::new(folder.path()))));
        while held()[2] == 0 {
            thread::sleep(SECOND / 100);
        }
        drop(joining);
        while held() != before {
            thread::sleep(SECOND / 100);
        }
    };
    supervise(rank_code, || Job::local(1, &[]).finish([0]));
}

struct Stuck;

#[async_trait]
impl Store for Stuck {
    async fn set(&self, key: &str, _: &[u8]) -> io::Result<()> {
        self.get(key).await.map(drop)
    }

    async fn get(&self, _: &str) -> io::Result<Option<Vec<u8>>> {
        loop {
            thread::park();
        }
    }
}

#[test]
fn a_store_that_blocks_its_thread_does_not_outlast_the_timeout() {
    let rank_code = || {
        let stuck = |rank| hasty().interface("lo").rank(rank, 2).store(Arc::new(Stuck));
        assert_fails(stuck(0), "the store did not answer");
        assert_fails(stuck(1), "does not answer");
    };
    supervise(rank_code, || Job::local(1, &[]).finish([0]));
}

#[test]
fn a_launcher_that_says_nothing_does_not_outlast_the_timeout() {
    let rank_code = || assert_fails(hasty(), "the launcher did not answer");
    supervise(rank_code, || {
        let launcher = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = launcher.local_addr().unwrap().to_string();
        let variables = [("RANK", ""), ("WORLD_SIZE", ""), ("PMI_ID", "0"), ("PMI_PORT", &port)];
        Job::local(1, &variables).finish([0]);
    });
}

#[test]
fn a_resolver_that_says_nothing_does_not_outlast_the_timeout() {
    let rank_code = || {
        let _silent = UdpSocket::bind("127.0.0.1:53").unwrap();
        assert_fails(hasty().rank(1, 2).address("silent.test:1"), "it does not answer");
        let offloading = options().timeout(SECOND).aggregator("silent.test:1");
        Communicator::threads(2, &offloading.offload(Offload::Required)).unwrap_err();
    };
    supervise(rank_code, || {
        let Some(hosts) = Hosts::new(&["eth0"]) else { return };
        let folder = tempdir().unwrap();
        let settings = folder.path().join("resolv.conf");
        // It would take longer than the test waits.
        let servers = "nameserver 127.0.0.1\n".repeat(3);
        fs::write(&settings, servers + "options timeout:30 attempts:5\n").unwrap();
        hosts.run(0, &format!("mount --bind '{}' /etc/resolv.conf", settings.display()));
        hosts.start(&[0]).finish([0]);
    });
}

#[test]
fn rank_0_ends_with_an_error_at_every_limit_on_descriptors() {
    let rank_code = || {
        let (limit, open) =
            (getrlimit(Resource::Nofile), fs::read_dir("/proc/self/fd").unwrap().count());
        let errors = (open - 1..open + 12).map(|most| {
            setrlimit(Resource::Nofile, Rlimit { current: Some(most as u64), ..limit }).unwrap();
            Communicator::join(&hasty().rank(0, 2)).unwrap_err().to_string()
        });
        say(errors.collect::<String>());
    };
    supervise(rank_code, || {
        let errors = Job::local(1, &[("ALLFOLD_LOG", "off")]).hear(0);
        assert!(errors.contains("accept its own connection") && errors.contains("did not arrive"));
    });
}
