//! How options, variables and defaults merge.

use allfold_transport_core::ErrorKind;

use super::*;

fn resolve(options: Options, variables: &[(&str, &str)]) -> Result<Settings> {
    options.resolve_in(&Environment::new(variables.iter().copied()))
}

#[test]
fn empty_variables_leave_the_defaults() {
    let variables =
        [("ALLFOLD_BACKEND", ""), ("ALLFOLD_TIMEOUT", ""), ("ALLFOLD_ALGORITHM", "auto")];
    let settings = resolve(Options::default(), &variables).unwrap();
    assert_eq!((settings.backend, settings.algorithm), (Backend::Auto, None));
    assert_eq!((settings.timeout.as_secs(), settings.name.as_str()), (600, "world"));
}

#[test]
fn an_option_wins_even_over_a_bad_variable() {
    let algorithm = Algorithm::ALL[0];
    let variables = [
        ("ALLFOLD_BACKEND", "pigeon"),
        ("ALLFOLD_TOKEN", "theirs"),
        ("ALLFOLD_ALGORITHM", algorithm.name()),
        ("ALLFOLD_INTERFACE", "eth1"),
        ("ALLFOLD_LOG", "INFO"),
    ];
    let options = Options::default().backend(Backend::Tcp).token("mine");
    let settings = resolve(options, &variables).unwrap();
    assert_eq!((settings.backend, settings.token.0), (Backend::Tcp, b"mine".to_vec()));
    assert_eq!((settings.algorithm, settings.log), (Some(algorithm), LogLevel::Info));
    assert_eq!(settings.interface.as_deref(), Some("eth1"));
}

#[test]
fn timeouts_take_units() {
    for (text, ms) in [("2", 2000), ("0.5", 500), ("250ms", 250), ("3 s", 3000), ("2m", 120_000)] {
        assert_eq!(parse_timeout(text).unwrap().as_millis(), ms, "{text}");
    }
    for text in ["0", "-1", "soon", "NaN", "inf", "5 days", "1é"] {
        assert!(parse_timeout(text).is_err(), "{text}");
    }
    let with = |timeout| Options::default().timeout(timeout).resolve_without_environment();
    assert_eq!(with(Duration::MAX).unwrap().timeout, LONGEST_TIMEOUT);
    assert!(with(Duration::ZERO).is_err());
}

#[test]
fn a_bad_value_is_shown_with_its_variable() {
    for (name, value, kind, remedy) in [
        ("ALLFOLD_VERBS_GID", "300", ErrorKind::InvalidArgument, "from 0 to 255"),
        ("ALLFOLD_BACKEND", "sim", ErrorKind::InvalidArgument, "simulator's API"),
        ("ALLFOLD_BACKEND", "udp", ErrorKind::InvalidArgument, "shm, tcp, verbs or ucx"),
        ("ALLFOLD_TIMEOUT", "long", ErrorKind::InvalidArgument, "30s"),
        ("ALLFOLD_NEWCOMER", "2", ErrorKind::InvalidArgument, "1 or 0"),
        ("ALLFOLD_LOG", "loud", ErrorKind::InvalidArgument, "off, warn or info"),
    ] {
        let error = resolve(Options::default(), &[(name, value)]).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), kind);
        assert!(message.starts_with(&format!("{name}={value:?}: ")), "{message}");
        assert!(message.contains(remedy), "{message}");
    }
}

#[test]
fn the_automatic_choice_wins_over_the_variable() {
    let options = Options::default().automatic_algorithm();
    assert_eq!(resolve(options, &[("ALLFOLD_ALGORITHM", "ring")]).unwrap().algorithm, None);
}

#[test]
fn every_released_variable_is_still_known() {
    let released = "BACKEND ALGORITHM TIMEOUT INTERFACE TOKEN LOG STORE ATTEMPT AGGREGATOR \
        AGGREGATOR_TOKEN COLLNET_PLUGIN VERBS_PORTS VERBS_GID VERBS_MTU UCX_LIBRARY \
        GPU_PEER_MEMORY GPU_SHARED_LAUNCH GPU_DIRECT GPU_SLOT_BYTES GPU_ERROR_GRACE GPU_MAX_BLOCKS JOB_ID \
        NEWCOMER NOTIFY_SOCKET";
    let variables = released.split(' ').map(|name| (format!("ALLFOLD_{name}"), "x".to_owned()));
    assert_eq!(Environment::new(variables).unknown_names(), []);
}

#[test]
fn unknown_names_are_matched_to_the_nearest() {
    let names = ["ALLFOLD_ALGO", "ALLFOLD_BAKEND", "ALLFOLD_LOG", "ALLFOLD_LOG_LEVEL", "PATH"];
    assert_eq!(
        Environment::new(names.map(|name| (name, "x"))).unknown_names(),
        [
            ("ALLFOLD_ALGO", "ALLFOLD_ALGORITHM"),
            ("ALLFOLD_BAKEND", "ALLFOLD_BACKEND"),
            ("ALLFOLD_LOG_LEVEL", "ALLFOLD_LOG"),
        ]
    );
}

#[test]
fn the_token_is_never_printed() {
    assert!(format!("{:?}", Options::default().token("hunter2")).contains("Some(Token(..))"));
}

#[test]
fn an_absurd_text_is_refused_and_not_repeated() {
    let setters: [fn(Options, String) -> Options; 5] =
        [Options::name, Options::job_id, Options::address, Options::ucx_library, Options::token];
    for set in setters {
        let error = resolve(set(Options::default(), "x".repeat(1 << 20)), &[]).unwrap_err();
        assert!(error.to_string().contains("has 1048576 bytes") && error.to_string().len() < 99);
    }
}
