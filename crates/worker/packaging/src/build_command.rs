//! A build command as Fission reads it: words split at white space, with no shell and no quoting.

const SHELL_SYNTAX: &[char] = &[';', '|', '&', '`', '$', '(', ')', '<', '>', '\n', '\r', '\0'];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CommandError {
    #[error("the build command is empty; name a program, such as `build` or `./build.sh`")]
    Empty,
    #[error(
        "the build command contains {0:?}, but no shell runs it; \
         put the commands in a script in the source and name that, such as `./build.sh`"
    )]
    ShellSyntax(char),
}

/// The program and its arguments.
pub fn split(command: &str) -> Result<(String, Vec<String>), CommandError> {
    // A YAML block leaves a line break at the end.
    let command = command.trim();
    if let Some(found) = command.chars().find(|character| SHELL_SYNTAX.contains(character)) {
        return Err(CommandError::ShellSyntax(found));
    }
    let mut words = command.split_whitespace().map(str::to_owned);
    Ok((words.next().ok_or(CommandError::Empty)?, words.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_split_without_quoting() {
        assert_eq!(split(" ./b.sh\t'a b'\r\n"), Ok(("./b.sh".into(), vec!["'a".into(), "b'".into()])));
    }

    #[test]
    fn shell_syntax_and_empty_commands_are_refused() {
        assert_eq!(split("make && make install"), Err(CommandError::ShellSyntax('&')));
        assert_eq!(split("a\nb"), Err(CommandError::ShellSyntax('\n')));
        assert_eq!(split("  "), Err(CommandError::Empty));
    }
}
