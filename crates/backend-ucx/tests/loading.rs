//! A library that is not UCX is a clear error.

use allfold_backend_ucx::{UcxConfig, UcxEndpoint};
use allfold_transport_core::ErrorKind;

#[test]
fn a_missing_or_wrong_library_is_named_with_the_remedy() {
    for (path, cause) in [("/absent/libucp.so.0", "No such file"), ("libc.so.6", "ucp_get_version")]
    {
        let mut config = UcxConfig::default();
        config.library = Some(path.into());
        let error = UcxEndpoint::open(&config).err().expect(path);
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        for words in [path, cause, "1.13 or later", "ALLFOLD_UCX_LIBRARY"] {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
