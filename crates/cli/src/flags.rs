//! Declaring and reading flags.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use clap::{Arg, ArgAction, ArgMatches, Command, parser::ValueSource, value_parser};

pub fn text(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help).allow_hyphen_values(true).overrides_with(name)
}

pub fn repeated(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help).allow_hyphen_values(true).action(ArgAction::Append)
}

pub fn number(name: &'static str, help: &'static str) -> Arg {
    text(name, help).value_name("N").value_parser(value_parser!(i64).range(0..=i64::from(i32::MAX)))
}

/// Takes `--flag`, `--flag=true` and `--flag=false`, as Go programs do.
pub fn switch(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name)
        .long(name)
        .help(help)
        .overrides_with(name)
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .hide_possible_values(true)
        .value_parser(clap::builder::BoolishValueParser::new())
}

pub fn name() -> Arg {
    text("name", "The object's name").required(true)
}

pub fn output_format() -> Arg {
    text("output", "The format").short('o').value_parser(["wide", "json", "yaml"])
}

pub fn group(name: &'static str, aliases: &'static [&'static str], about: &'static str) -> Command {
    Command::new(name)
        .visible_aliases(aliases)
        .about(about)
        .subcommand_required(true)
        .arg_required_else_help(true)
}

pub fn verb(name: &'static str, about: &'static str, flags: impl IntoIterator<Item = Arg>) -> Command {
    Command::new(name).about(about).args(flags)
}

/// A command of Fission's that is only recognized, in order to say that it is not supported.
pub fn unsupported(name: &'static str) -> Command {
    verb(name, "Not supported", [Arg::new("rest").num_args(0..).allow_hyphen_values(true)]).hide(true)
}

/// One command's flags. A flag that the command lacks reads as not given.
#[derive(Clone, Copy)]
pub struct Flags<'a> {
    matches: &'a ArgMatches,
    /// An update changes only what is given, so it must not see defaults.
    with_defaults: bool,
}

impl<'a> Flags<'a> {
    pub fn new(matches: &'a ArgMatches) -> Self {
        Self { matches, with_defaults: true }
    }

    pub fn without_defaults(self) -> Self {
        Self { with_defaults: false, ..self }
    }

    pub fn given(self, name: &str) -> bool {
        self.matches.try_contains_id(name).unwrap_or(false)
            && self.matches.value_source(name) != Some(ValueSource::DefaultValue)
    }

    pub fn first_given<'n>(self, names: &[&'n str]) -> Option<&'n str> {
        names.iter().copied().find(|name| self.given(name))
    }

    /// Fails with `--FLAG {why}` if one of them is given.
    pub fn refuse(self, names: &[&str], why: &str) -> Result<()> {
        self.first_given(names).map_or(Ok(()), |flag| bail!("--{flag} {why}"))
    }

    pub fn get<T: Clone + Send + Sync + 'static>(self, name: &str) -> Option<T> {
        let value = self.matches.try_get_one::<T>(name).ok().flatten();
        value.filter(|_| self.with_defaults || self.given(name)).cloned()
    }

    /// Overwrites `field` if the flag has a value.
    pub fn set<T: Clone + Send + Sync + 'static>(self, name: &str, field: &mut T) {
        if let Some(value) = self.get(name) {
            *field = value;
        }
    }

    pub fn text(self, name: &str) -> String {
        self.get(name).unwrap_or_default()
    }

    pub fn number(self, name: &str) -> i64 {
        self.get(name).unwrap_or_default()
    }

    pub fn is_on(self, name: &str) -> bool {
        self.get(name).unwrap_or_default()
    }

    pub fn all(self, name: &str) -> Vec<String> {
        let values = self.matches.try_get_many::<String>(name).ok().flatten();
        values.filter(|_| self.with_defaults || self.given(name)).into_iter().flatten().cloned().collect()
    }

    /// Applies a repeated flag of [`changes`] to a map, whose other keys stay.
    pub fn merge(self, name: &str, map: &mut BTreeMap<String, String>) -> Result<()> {
        self.all(name).iter().try_for_each(|change| merge(name, change, map))
    }
}

/// A repeated flag that takes `KEY=VALUE` to set a key, and as in kubectl `KEY-` to remove it.
pub fn changes(name: &'static str, help: &'static str) -> Arg {
    repeated(name, help).value_name("KEY=VALUE|KEY-")
}

/// The key, and its value unless it is to be removed.
pub fn split_change(flag: &str, change: &str) -> Result<(String, Option<String>)> {
    match change.trim().strip_suffix('-').filter(|key| !key.is_empty() && !key.contains('=')) {
        Some(key) => Ok((key.to_owned(), None)),
        None => match split_pair(flag, change, '=') {
            Ok((key, value)) => Ok((key, Some(value))),
            Err(_) => bail!("--{flag} takes KEY=VALUE, or KEY- to remove one, not {change:?}"),
        },
    }
}

pub fn merge(flag: &str, change: &str, map: &mut BTreeMap<String, String>) -> Result<()> {
    match split_change(flag, change)? {
        (key, Some(value)) => map.insert(key, value),
        (key, None) => map.remove(&key),
    };
    Ok(())
}

pub fn split_pair(flag: &str, pair: &str, separator: char) -> Result<(String, String)> {
    let (key, value) = pair
        .split_once(separator)
        .filter(|(key, _)| !key.trim().is_empty())
        .with_context(|| format!("--{flag} takes KEY{separator}VALUE, not {pair:?}"))?;
    Ok((key.trim().to_owned(), value.to_owned()))
}
