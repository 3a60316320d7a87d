//! Flags as Go programs take them, since manifests written for upstream must work unchanged.

use std::{ffi::OsString, time::Duration};

use clap::{
    Arg, ArgAction, ArgMatches, Command, CommandFactory, FromArgMatches, error::ErrorKind, parser::ValueSource,
};

/// A flag that is accepted and has no meaning here.
#[derive(Clone, Copy, Debug)]
pub enum Inert {
    /// A flag that takes a value.
    Value(&'static str),
    /// A boolean flag.
    Switch(&'static str),
}

/// The inert flags that both programs accept.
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
    /// The values of the flags.
    pub flags: T,
    /// The inert flags that were given.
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
/// of a repeated flag wins. A command's flags may also follow its subcommands.
pub fn command<T: CommandFactory>(inert: &[Inert]) -> Command {
    let inert = inert.iter().chain(SHARED_INERT).map(|flag| match *flag {
        Inert::Value(name) => Arg::new(name).long(name).value_name("VALUE"),
        Inert::Switch(name) => Arg::new(name).long(name).value_parser(boolean),
    });
    in_go_syntax(T::command().args(inert.map(|arg| arg.help_heading(INERT_HEADING).hide_short_help(true))))
}

fn in_go_syntax(command: Command) -> Command {
    let has_subcommands = command.has_subcommands();
    let adapt = |arg: Arg| {
        // A positional argument that took hyphens would swallow a mistyped flag.
        if arg.is_positional() {
            return arg;
        }
        let arg = arg.global(has_subcommands);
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
    };
    command.args_override_self(true).mut_args(adapt).mut_subcommands(in_go_syntax)
}

/// Parses a command line, the program's name included.
pub fn parse<T: CommandFactory + FromArgMatches>(
    inert: &[Inert],
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<Parsed<T>, clap::Error> {
    let mut command = command::<T>(inert);
    let matches = command.try_get_matches_from_mut(arguments.into_iter().filter_map(normalise))?;
    if let Some(message) = find_swallowed_flag(&command, &matches) {
        return Err(command.error(ErrorKind::InvalidValue, message));
    }
    let given = command.get_arguments().filter(|arg| {
        arg.get_help_heading() == Some(INERT_HEADING)
            && matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
    });
    Ok(Parsed {
        inert: given.map(|arg| format!("--{}", arg.get_id())).collect(),
        flags: T::from_arg_matches(&matches)?,
    })
}

/// In `--cluster-name --dry-run`, Go takes the second flag for the value of the first, and so turns it off unnoticed.
fn find_swallowed_flag(command: &Command, matches: &ArgMatches) -> Option<String> {
    for arg in command.get_arguments() {
        let Some(name) = arg.get_long() else { continue };
        let mut values = matches.try_get_raw(arg.get_id().as_str()).ok().flatten().into_iter().flatten();
        if let Some(value) = values.find(|value| value.as_encoded_bytes().starts_with(b"--")) {
            return Some(format!("--{name} needs a value, and is followed by the flag {}", value.display()));
        }
    }
    let (name, matches) = matches.subcommand()?;
    find_swallowed_flag(command.find_subcommand(name)?, matches)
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
    match rest {
        "" => return Err(EXPECTED),
        "0" => return Ok(Duration::ZERO),
        _ => {}
    }
    let is_in_number = |character: char| character.is_ascii_digit() || character == '.';
    let mut nanoseconds = 0.0;
    while !rest.is_empty() {
        let (number, after_number) = rest.split_at(rest.find(|character| !is_in_number(character)).ok_or(EXPECTED)?);
        let (unit, after_unit) = after_number.split_at(after_number.find(is_in_number).unwrap_or(after_number.len()));
        let scale = match unit {
            "ns" => 1.0,
            "us" | "µs" | "μs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return Err(EXPECTED),
        };
        nanoseconds += number.parse::<f64>().map_err(|_| EXPECTED)? * scale;
        rest = after_unit;
    }
    let total = Duration::from_nanos(nanoseconds.round() as u64);
    if total > Duration::from_hours(24 * 365) {
        return Err("expected a year at most");
    }
    Ok(total)
}

/// As [`duration`], for a period, which cannot be zero.
pub fn period(text: &str) -> Result<Duration, &'static str> {
    match duration(text)? {
        Duration::ZERO => Err("expected more than 0s"),
        period => Ok(period),
    }
}

/// The value of a text flag, unless it is empty.
pub fn given(value: &str) -> Option<&str> {
    if value.is_empty() { None } else { Some(value) }
}
