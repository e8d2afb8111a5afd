//! The network interface of the built library, on TCP and UCX.

mod failures;
mod loading;
mod plugin;
mod process;
mod proxy;
mod traffic;

process::on_every_backend!(tcp);
process::on_every_backend!(ucx);

mod settings {
    crate::process::on_backend!(tcp: loading::{
        it_describes_one_device,
        it_may_be_started_and_unloaded_again,
        a_named_back_end_never_falls_back,
        a_useless_handle_is_explained,
        wrong_calls_are_refused,
    });
}

mod huge {
    crate::process::on_backend!(tcp: traffic::{#[ignore = "slow"] a_message_may_pass_4_gib});
}
