//! Runs each test in a process of its own, since the plugin reads the environment and has state.

use std::process::{Child, Command, Stdio};

use crate::plugin::Handle;

const TEST: &str = "ISOLATED_TEST";
const HANDLE: &str = "ISOLATED_TEST_HANDLE";

fn this_test(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([name, "--exact", "--include-ignored", "--nocapture"]).env(TEST, name);
    command
}

pub fn isolated(path: &str, backend: &str, body: fn()) {
    if std::env::var_os(TEST).is_some() {
        return body();
    }
    let mut command = this_test(path.split_once("::").unwrap().1);
    command.env("ALLFOLD_BACKEND", backend).env("ALLFOLD_INTERFACE", "lo");
    command.env("UCX_NET_DEVICES", "lo").env("ALLFOLD_VERBS_PORTS", "rxe0");
    let output = command.output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    let text = String::from_utf8_lossy(&text);
    assert!(output.status.success() && text.contains("1 passed"), "{}: {text}", output.status);
}

/// A module named after a back end, which runs these functions on it.
macro_rules! on_backend {
    ($backend:ident: $($module:ident::{$($(#[$flag:meta])* $test:ident),* $(,)?}),*) => {
        mod $backend {
            $($(
                #[test]
                $(#[$flag])*
                fn $test() {
                    let path = concat!(module_path!(), "::", stringify!($test));
                    crate::process::isolated(path, stringify!($backend), crate::$module::$test);
                }
            )*)*
        }
    };
}
pub(crate) use on_backend;

/// What every back end passes.
macro_rules! on_every_backend {
    ($backend:ident) => {
        crate::process::on_backend!($backend:
            traffic::{
                seeded_traffic_arrives_and_is_counted,
                threads_connect_and_send_at_once,
                a_full_window_of_requests_is_taken,
                connections_are_cheap_and_give_all_back,
            },
            failures::{
                a_send_longer_than_its_receive_is_an_error,
                a_finished_send_outlasts_its_process,
                a_killed_peer_is_named,
                strangers_are_ignored,
                an_abort_frees_its_buffers_and_spares_other_connections,
            }
        );
    };
}
pub(crate) use on_every_backend;

/// The same test again, as the process that connects. It is killed when this is dropped.
pub struct Peer(pub Child);

impl Peer {
    pub fn start(handle: Handle) -> Self {
        let handle = handle.map(|byte| byte.to_string()).join(" ");
        let mut command = this_test(&std::env::var(TEST).unwrap());
        Self(command.env(HANDLE, handle).stdout(Stdio::null()).spawn().unwrap())
    }

    /// `Some` in that process.
    pub fn handle() -> Option<Handle> {
        let text = std::env::var(HANDLE).ok()?;
        Vec::from_iter(text.split(' ').map(|byte| byte.parse().unwrap())).try_into().ok()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub fn set_variable(name: &str, value: &str) {
    // SAFETY: the process runs one test, and no call of the plugin is under way.
    unsafe { std::env::set_var(name, value) };
}
