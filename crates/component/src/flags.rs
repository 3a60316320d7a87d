//! Flags as Go programs take them, since manifests written for upstream must work unchanged.

use std::{ffi::OsString, time::Duration};

use clap::{Arg, ArgAction, Command, CommandFactory, FromArgMatches, parser::ValueSource};

/// A flag that is accepted and has no meaning here.
#[derive(Clone, Copy, Debug)]
pub enum Inert {
    /// One that takes a value.
    Value(&'static str),
    /// A boolean.
    Switch(&'static str),
}

/// Those of both programs.
const SHARED_INERT: &[Inert] = &[
    Inert::Value("authentication-kubeconfig"),
    Inert::Value("authorization-kubeconfig"),
    Inert::Switch("authentication-tolerate-lookup-failure"),
    Inert::Switch("contention-profiling"),
    Inert::Switch("disable-http2-serving"),
    Inert::Value("feature-gates"),
    Inert::Value("http2-max-streams-per-connection"),
    Inert::Value("kube-api-content-type"),
    Inert::Value("log-flush-frequency"),
    Inert::Switch("logtostderr"),
    Inert::Value("min-resync-period"),
    Inert::Switch("permit-address-sharing"),
    Inert::Switch("permit-port-sharing"),
    Inert::Switch("profiling"),
    Inert::Value("requestheader-allowed-names"),
    Inert::Value("requestheader-client-ca-file"),
    Inert::Value("requestheader-extra-headers-prefix"),
    Inert::Value("requestheader-group-headers"),
    Inert::Value("requestheader-uid-headers"),
    Inert::Value("requestheader-username-headers"),
    Inert::Value("tls-curve-preferences"),
    Inert::Value("tls-sni-cert-key"),
    Inert::Value("vmodule"),
];

/// The flags of a program.
#[derive(Debug)]
pub struct Parsed<T> {
    /// Their values.
    pub flags: T,
    /// The inert ones that were given.
    inert: Vec<String>,
}

impl<T> Parsed<T> {
    /// The values, once the inert flags have been named in the log.
    pub fn announce(self) -> T {
        if !self.inert.is_empty() {
            tracing::info!(flags = self.inert.join(" "), "These flags are accepted and have no effect");
        }
        self.flags
    }
}

const INERT_HEADING: &str = "Accepted, with no effect";

/// The command for `T`, in Go's syntax: a boolean is `--k` or `--k=false`, a value may begin with a hyphen, and the last
/// of a repeated flag wins.
pub fn command<T: CommandFactory>(inert: &[Inert]) -> Command {
    let inert = inert.iter().chain(SHARED_INERT).map(|flag| match *flag {
        Inert::Value(name) => Arg::new(name).long(name).value_name("VALUE"),
        Inert::Switch(name) => Arg::new(name).long(name).value_parser(boolean),
    });
    let command = T::command().args(inert.map(|arg| arg.help_heading(INERT_HEADING).hide_short_help(true)));
    command.args_override_self(true).mut_args(|arg| {
        if arg.get_value_parser().type_id() != std::any::TypeId::of::<bool>() {
            return arg.allow_hyphen_values(true);
        }
        let arg = if arg.get_default_values().is_empty() { arg.default_value("false") } else { arg };
        arg.action(ArgAction::Set)
            .value_parser(boolean)
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
    })
}

/// Parses a command line, the program's name included.
pub fn parse<T: CommandFactory + FromArgMatches>(
    inert: &[Inert],
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<Parsed<T>, clap::Error> {
    let mut command = command::<T>(inert);
    let matches = command.try_get_matches_from_mut(arguments.into_iter().filter_map(normalise))?;
    let given = command.get_arguments().filter(|arg| {
        arg.get_help_heading() == Some(INERT_HEADING)
            && matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
    });
    Ok(Parsed {
        inert: given.map(|arg| format!("--{}", arg.get_id())).collect(),
        flags: T::from_arg_matches(&matches)?,
    })
}

/// Go takes `_` for `-` in a flag's name, and a value for `--version`.
fn normalise(argument: OsString) -> Option<OsString> {
    let Some(flag) = argument.to_str().filter(|text| text.starts_with("--")) else { return Some(argument) };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    match (name, value) {
        ("--version", "=false") => None,
        ("--version", _) => Some(name.into()),
        _ => Some(format!("{}{value}", name.replace('_', "-")).into()),
    }
}

/// Go's `strconv.ParseBool`.
pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("expected true or false"),
    }
}

/// Go's `time.ParseDuration`, up to a year and without negative values.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    const EXPECTED: &str = "expected a duration such as 10s or 1m30s";
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanoseconds = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !in_number(c)).ok_or(EXPECTED)?);
        let unit;
        (unit, rest) = tail.split_at(tail.find(in_number).unwrap_or(tail.len()));
        let units =
            [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("μs", 1e3), ("ms", 1e6), ("s", 1e9), ("m", 60e9), ("h", 3600e9)];
        let (_, scale) = units.into_iter().find(|(name, _)| *name == unit).ok_or(EXPECTED)?;
        nanoseconds += number.parse::<f64>().map_err(|_| EXPECTED)? * scale;
        if rest.is_empty() {
            let total = Duration::from_nanos(nanoseconds.round() as u64);
            return Some(total)
                .filter(|total| *total <= Duration::from_hours(24 * 365))
                .ok_or("expected a year at most");
        }
    }
}

/// As [`duration`], for a period, which cannot be zero.
pub fn period(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|period| !period.is_zero()).ok_or("expected more than 0s")
}

/// The value of a text flag, unless it is empty.
pub fn given(value: &str) -> Option<&str> {
    Some(value).filter(|value| !value.is_empty())
}
