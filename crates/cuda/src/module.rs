//! Loading PTX, and launching its kernels.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use allfold_gpu_core::Stream;
use allfold_reduce::DataType;
use allfold_transport_core::Result;
use cudarc::driver::result::occupancy::max_active_block_per_multiprocessor;
use cudarc::driver::result::{launch_kernel, module};
use cudarc::driver::sys;

use crate::driver::{Context, Status, handle};

/// Compiled kernels. Loading and dropping one wait for the device, and need its context current.
pub(crate) struct Module(sys::CUmodule);

/// A kernel, valid for as long as its [`Module`].
#[derive(Clone, Copy)]
pub(crate) struct Function(sys::CUfunction);

// SAFETY: the driver lets any thread use these handles.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}
// SAFETY: as above.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Module {
    pub fn load(ptx: &str) -> Result<Self> {
        let ptx = CString::new(ptx).expect("PTX is text");
        // SAFETY: the text ends in a zero.
        unsafe { module::load_data(ptx.as_ptr().cast()) }
            .map(Self)
            .or_cannot("load allfold's kernels, which need compute capability 7.0 or later")
    }

    /// Finds a kernel and puts it on the device, so that its first launch need not.
    pub fn function(&self, name: &str) -> Result<Function> {
        let symbol = CString::new(name).expect("a kernel's name is text");
        // SAFETY: the module is loaded.
        let function = unsafe { module::get_function(self.0, symbol) };
        function.map(Function).or_cannot(format_args!("load the kernel {name}"))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and none of its functions is launched again.
        unsafe { sys::cuModuleUnload(self.0) };
    }
}

impl Function {
    /// How many blocks of `threads` fill the device of `context`, which is current.
    pub fn resident_blocks(self, context: &Context, threads: u32) -> Result<u32> {
        // SAFETY: the function is loaded.
        let blocks = unsafe { max_active_block_per_multiprocessor(self.0, threads as i32, 0) }
            .or_cannot("size a kernel's grid")?;
        Ok(blocks.max(1) as u32 * context.multiprocessors()?)
    }

    /// # Safety
    ///
    /// The kernel takes one parameter, laid out as `P`, and may use all that it points to.
    pub unsafe fn launch<P>(
        self,
        stream: Stream,
        [blocks, rows]: [u32; 2],
        threads: u32,
        parameter: &P,
    ) -> Result<()> {
        let mut parameters = [std::ptr::from_ref(parameter).cast_mut().cast::<c_void>()];
        let (grid, block) = ((blocks, rows, 1), (threads, 1, 1));
        // SAFETY: the caller vouches for the parameter, which the driver copies.
        unsafe { launch_kernel(self.0, grid, block, 0, handle(stream), &mut parameters) }
            .or_cannot("launch a kernel")
    }
}

/// A module's kernels: one that only copies, and one for each type.
pub(crate) struct Typed {
    /// Each with how many blocks fill the device.
    functions: Vec<(Function, u32)>,
    _module: Arc<Module>,
}

impl Typed {
    /// Those of `module` whose names start with `prefix`. `context` is current.
    pub fn new(context: &Context, module: Arc<Module>, prefix: &str, threads: u32) -> Result<Self> {
        let names = ["copy"].into_iter().chain(DataType::ALL.map(DataType::name));
        let functions = names.map(|name| {
            let function = module.function(&format!("{prefix}_{name}"))?;
            Ok((function, function.resident_blocks(context, threads)?))
        });
        Ok(Self { functions: functions.collect::<Result<_>>()?, _module: module })
    }

    pub fn of(&self, data_type: Option<DataType>) -> (Function, u32) {
        self.functions[data_type.map_or(0, |it| it as usize + 1)]
    }

    /// How many blocks of any of them fit on the device.
    pub fn resident_blocks(&self) -> u32 {
        self.functions.iter().map(|it| it.1).min().unwrap_or(1)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::{Path, PathBuf};

    fn kernel_files(extension: &str) -> Vec<PathBuf> {
        let folder = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels")).unwrap();
        let mut paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.extension().is_some_and(|it| it == extension));
        paths.sort();
        assert!(!paths.is_empty());
        paths
    }

    #[test]
    fn the_ptx_was_made_from_these_sources() {
        for source in kernel_files("cu") {
            let inputs = [source.clone()].into_iter().chain(kernel_files("cuh"));
            let hash = (inputs.flat_map(|path| fs::read(path).unwrap()))
                .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
                    (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
                });
            let ptx = fs::read_to_string(source.with_extension("ptx")).unwrap();
            let is_fresh = ptx.lines().next().unwrap().contains(&format!("{hash:016x}"));
            assert!(is_fresh, "the PTX of {} is stale: run scripts/build-ptx", source.display());
        }
    }

    #[test]
    fn the_ptx_rounds_as_the_cpu_does() {
        for path in kernel_files("ptx") {
            let ptx = fs::read_to_string(&path).unwrap();
            // Without `.rn`, the driver may fuse a product with a sum.
            for inexact in ["fma.", ".ftz", ".approx", "div.full", "add.f", "mul.f"] {
                assert!(!ptx.contains(inexact), "{} has {inexact}", path.display());
            }
        }
    }
}
