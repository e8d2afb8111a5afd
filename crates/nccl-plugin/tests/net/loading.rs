//! What NCCL asks before it connects, and wrong settings and calls.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use allfold_nccl_abi::{CUDA_MEMORY, HOST_MEMORY, Opaque};

use crate::failures::expect;
use crate::plugin::{Plugin, call, log, until};
use crate::process::set_variable;
use crate::traffic::exchange;

pub fn it_describes_one_device() {
    let Plugin { net, .. } = Plugin::load().unwrap();
    let (mut count, mut properties) = (0, MaybeUninit::uninit());
    call!(net, devices(&mut count)).unwrap();
    expect(call!(net, get_properties(1, properties.as_mut_ptr())), &["no device 1"]);
    call!(net, get_properties(0, properties.as_mut_ptr())).unwrap();
    // SAFETY: the call has filled them.
    let properties = unsafe { properties.assume_init() };
    // SAFETY: both are constant strings.
    let names = [net.name, properties.name].map(|name| unsafe { CStr::from_ptr(name) });
    assert_eq!(names, [c"allfold", c"allfold-tcp"]);
    assert_eq!((count, properties.memory_kinds, properties.max_receives), (1, HOST_MEMORY, 8));
    assert!(properties.megabits_per_second > 0);
}

pub fn it_may_be_started_and_unloaded_again() {
    for seed in 0..3 {
        let plugin = Plugin::load().unwrap();
        let pair = plugin.pair();
        plugin.init().unwrap();
        exchange(pair, seed);
    }
}

pub fn a_named_back_end_never_falls_back() {
    set_variable("ALLFOLD_UCX_LIBRARY", "/absent/%s%n/libucp.so");
    set_variable("ALLFOLD_VERBS_PORTS", "absent");
    for (backend, phrases) in [
        ("ucx", ["ncclSystemError", "/absent/%s%n/libucp.so"]),
        ("verbs", ["ncclSystemError", "init"]),
        ("shm", ["ncclInvalidUsage", "cannot carry NCCL's data"]),
        ("pigeon", ["ncclInvalidUsage", "unknown back end"]),
    ] {
        set_variable("ALLFOLD_BACKEND", backend);
        expect(Plugin::load(), &phrases);
    }
    set_variable("ALLFOLD_BACKEND", "auto");
    exchange(Plugin::load().unwrap().pair(), 0);
    assert!(log().last().unwrap().contains("the tcp connection"));
    set_variable("ALLFOLD_INTERFACE", "absent");
    expect(Plugin::load(), &["ncclInvalidUsage", "no network interface \"absent\""]);
}

pub fn a_useless_handle_is_explained() {
    let plugin = Plugin::load().unwrap();
    let (listener, handle) = plugin.listen();
    expect(plugin.connect([0; 128]), &["ncclInvalidUsage", "another plugin or version"]);
    drop(listener);
    expect(until(|| plugin.connect(handle)), &["ncclRemoteError", "127.0.0.1", "refused"]);
    set_variable("ALLFOLD_BACKEND", "ucx");
    plugin.init().unwrap();
    expect(plugin.connect(handle), &["ncclInvalidUsage", "uses ucx and its peer uses tcp"]);
}

pub fn wrong_calls_are_refused() {
    let plugin = Plugin::load().unwrap();
    let (net, (_sender, receiver)) = (plugin.net, plugin.pair());
    let (comm, mut answer) = (receiver.comm, 1 as Opaque);
    fn no<T>() -> *mut T {
        null_mut()
    }
    call!(net, flush(comm, 0, no(), no(), no(), &mut answer)).unwrap();
    assert!(answer.is_null());
    expect(call!(net, register(comm, no(), 8, CUDA_MEMORY, &mut answer)), &["not host memory"]);
    expect(call!(net, receive(comm, 9, no(), no(), no(), no(), no(), &mut answer)), &["not 9"]);
    expect(call!(net, send(comm, no(), 0, 0, no(), no(), &mut answer)), &["the wrong call"]);
    expect(call!(net, test(no(), &mut 0, no())), &["null pointer"]);
}
