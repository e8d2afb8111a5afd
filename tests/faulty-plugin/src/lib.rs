//! Passes calls on to the CollNet plugin in `TEST_PLUGIN`, except as `TEST_FAULT` says.
//!
//! It has version 11 of the interface, and like NVIDIA's it needs its network started first. It
//! prints what it is asked for, as a rank of the tests would.

use std::env;
use std::ffi::c_int;
use std::sync::OnceLock;

use allfold_nccl_abi::{
    CollNet, CollNetV11, Config, DataTypeCode, LOG_WARN, Logger, NetV11, Opaque, OperatorCode,
    Status,
};

const CONTEXT: usize = 0xc0ffee;
const BF16: DataTypeCode = DataTypeCode(9);
const PRODUCT: OperatorCode = OperatorCode(1);

static STARTED: OnceLock<(&'static CollNet, Logger)> = OnceLock::new();

fn real() -> &'static CollNet {
    STARTED.get().expect("the network has been started").0
}

fn has_fault(name: &str) -> bool {
    env::var("TEST_FAULT").is_ok_and(|fault| fault == name)
}

/// Defines a function that may return early, and otherwise calls that of the real plugin.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) $before:block)*) => {$(
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            $before
            // SAFETY: the caller keeps to the interface.
            unsafe { real().$name.unwrap()($($argument),*) }
        }
    )*};
}

forward! {
    devices(count: *mut c_int) {}
    connect(handles: *mut Opaque, ranks: c_int, rank: c_int, listener: Opaque, comm: *mut Opaque) {
        println!("the rank says: connect");
        while has_fault("block") {
            std::thread::park();
        }
        if has_fault("refuse") {
            let (logger, format) = (STARTED.get().unwrap().1, c"%s has %d of %d trees, %lu%% (%s)");
            let (file, who, why) = (c"".as_ptr(), c"the switch".as_ptr(), c"quota".as_ptr());
            // SAFETY: the arguments are those of the format.
            unsafe { logger(LOG_WARN, 0, file, 0, format.as_ptr(), who, 0, 8, 100u64, why) };
            return Status::INTERNAL_ERROR;
        }
    }
    register(comm: Opaque, data: Opaque, bytes: usize, kind: c_int, region: *mut Opaque) {
        if has_fault("register") {
            return Status::SYSTEM_ERROR;
        }
    }
    deregister(comm: Opaque, region: Opaque) {}
    all_reduce(comm: Opaque, input: Opaque, output: Opaque, count: usize, data_type: DataTypeCode, operator: OperatorCode, from: Opaque, to: Opaque, request: *mut Opaque) {
        assert!(!has_fault("types") || data_type != BF16 && operator != PRODUCT);
        if has_fault("reduce") && count == 1000 {
            return Status::SYSTEM_ERROR;
        }
        if has_fault("warn") && count == 1000 {
            // SAFETY: the format takes no argument, and the caller lends the place.
            unsafe {
                STARTED.get().unwrap().1(LOG_WARN, 0, c"".as_ptr(), 0, c"no buffer".as_ptr());
                request.write(std::ptr::dangling_mut());
            }
            return Status::SUCCESS;
        }
    }
    test(request: Opaque, done: *mut c_int, bytes: *mut c_int) {
        assert!(!bytes.is_null());
    }
    reduce_support(data_type: DataTypeCode, operator: OperatorCode, is_supported: *mut c_int) {
        if has_fault("types") && (data_type == BF16 || operator == PRODUCT) {
            // SAFETY: the caller lends the place.
            unsafe { is_supported.write(0) };
            return Status::SUCCESS;
        }
    }
    close(comm: Opaque) {
        println!("the rank says: close");
        while has_fault("stay") {
            std::thread::park();
        }
    }
    close_listener(listener: Opaque) {}
}

unsafe extern "C" fn start_network(
    _: *mut Opaque,
    _: u64,
    _: *mut Config,
    logger: Option<Logger>,
    _: Opaque,
) -> Status {
    // SAFETY: the tests name allfold's plugin, which is never unloaded.
    let table = unsafe {
        let library = libloading::Library::new(env::var_os("TEST_PLUGIN").unwrap()).unwrap();
        &**Box::leak(Box::new(library)).get::<*const CollNet>(b"ncclCollNetPlugin_v10").unwrap()
    };
    assert!(STARTED.set((table, logger.unwrap())).is_ok());
    if has_fault("init") { Status::SYSTEM_ERROR } else { Status::SUCCESS }
}

unsafe extern "C" fn init(context: *mut Opaque, _: u64, logger: Option<Logger>) -> Status {
    // SAFETY: the caller keeps to the interface.
    unsafe {
        context.write(std::ptr::without_provenance_mut(CONTEXT));
        real().init.unwrap()(logger)
    }
}

unsafe extern "C" fn listen(
    context: Opaque,
    device: c_int,
    handle: Opaque,
    listener: *mut Opaque,
) -> Status {
    assert_eq!(context.addr(), CONTEXT);
    // SAFETY: the caller keeps to the interface.
    unsafe { real().listen.unwrap()(device, handle, listener) }
}

#[unsafe(no_mangle)]
static ncclNetPlugin_v11: NetV11 = NetV11 { name: c"faulty".as_ptr(), init: Some(start_network) };

#[unsafe(no_mangle)]
static ncclCollNetPlugin_v11: CollNetV11 = CollNetV11 {
    name: c"faulty".as_ptr(),
    init: Some(init),
    devices: Some(devices),
    get_properties: None,
    listen: Some(listen),
    connect: Some(connect),
    reduce_support: Some(reduce_support),
    register: Some(register),
    register_dma_buf: None,
    deregister: Some(deregister),
    all_reduce: Some(all_reduce),
    all_gather: None,
    reduce_scatter: None,
    flush: None,
    test: Some(test),
    close: Some(close),
    close_listener: Some(close_listener),
    make_virtual_device: None,
};
