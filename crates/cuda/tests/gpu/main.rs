//! Tests on a real GPU. Without one each is skipped by name, or fails if `REQUIRE_GPU` is set.
//!
//! `--ignored --nocapture` prints timings. `SMALL_GPU_TESTS` shrinks the tests for
//! `compute-sanitizer --report-api-errors no`, which must not be told to force blocking launches.

mod arithmetic;
mod fixture;
mod launches;
mod memory;
mod processes;
mod speed;

use allfold_transport_core::ErrorKind;

#[test]
fn a_missing_driver_or_gpu_is_an_error_that_names_it() {
    let error = allfold_cuda::context(4096).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { allfold_cuda::cudarc::driver::sys::is_culib_present() } {
        assert!(error.to_string().contains("no NVIDIA driver"), "{error}");
    }
    match allfold_cuda::devices() {
        Ok(devices) => {
            assert!(error.to_string().contains("no GPU 4096"), "{error}");
            assert!(devices[0].ends_with(" GiB"), "{devices:?}");
        }
        Err(same) => assert_eq!(same, error),
    }
}
