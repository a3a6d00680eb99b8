//! The fixed text around the parts of an answer, such as `<tool_call>{"name": "«name»", "arguments": `.
//!
//! The parser matches a pattern, the grammar allows it, and a call in the history is written from it.

/// The most whitespace that one gap may hold. It bounds what a parser has to hold back.
pub const MAX_SPACE: usize = 40;
pub const MAX_ID: usize = 64;
pub const MAX_KEY: usize = 512;
/// What a key between tags cannot hold.
pub const KEY_ENDS: [char; 4] = ['<', '>', '"', '\n'];

#[derive(Debug, Clone, PartialEq)]
pub enum Piece {
    Text(String),
    /// Any whitespace or none. The model usually writes this.
    Space(String),
    /// The name of a tool.
    Name,
    /// An id that the model gives its call.
    Id,
    /// The number of a call.
    Index,
    /// The name of an argument.
    Key,
    /// What follows has to be there, but is not part of the match.
    LookAhead,
}

/// The forms that a marker can take. The first is the usual one. The default has none, and so never matches.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pattern {
    pub forms: Vec<Vec<Piece>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Match<'a> {
    No,
    /// More text will tell.
    Partial,
    /// Its length, and the name or the key in it.
    Whole(usize, &'a str),
}

impl Pattern {
    /// Reads an example, in which `«name»`, `«id»` and `«index»` stand for those, and `«a¦b»` for `a` or `b`.
    pub fn new(example: &str) -> Self {
        Self::read(&mut &*example, false)
    }

    /// Exactly this text, with no gaps.
    pub fn exact(text: &str) -> Self {
        Self::of((!text.is_empty()).then(|| Piece::Text(text.to_owned())))
    }

    pub fn of(pieces: impl IntoIterator<Item = Piece>) -> Self {
        let mut form = Vec::new();
        pieces.into_iter().for_each(|piece| push(&mut form, piece));
        Self { forms: vec![form] }
    }

    fn read(rest: &mut &str, is_nested: bool) -> Self {
        let (mut all, mut form) = (Self::default(), Self::exact(""));
        loop {
            let at = rest.find(|letter| letter == '«' || is_nested && "¦»".contains(letter)).unwrap_or(rest.len());
            form = form.then(&Self::of(words(&rest[..at]).flat_map(pieces_of)));
            let mut letters = rest[at..].chars();
            let mark = letters.next();
            *rest = letters.as_str();
            if mark == Some('«') {
                let placeholders = [("name»", Piece::Name), ("id»", Piece::Id), ("index»", Piece::Index)];
                form = form.then(&match placeholders.into_iter().find(|(word, _)| rest.starts_with(word)) {
                    Some((word, piece)) => {
                        *rest = &rest[word.len()..];
                        Self::of([piece])
                    }
                    None => Self::read(rest, true),
                });
                continue;
            }
            (all, form) = (all.or(&form), Self::exact(""));
            if mark != Some('¦') {
                return all;
            }
        }
    }

    pub fn then(&self, next: &Self) -> Self {
        let pairs = self.forms.iter().flat_map(|form| next.forms.iter().map(move |more| form.iter().chain(more)));
        pairs.fold(Self::default(), |all, pieces| all.or(&Self::of(pieces.cloned())))
    }

    /// This, then any whitespace, then `next`.
    pub fn then_spaced(&self, next: &Self) -> Self {
        self.then(&Self::of([Piece::Space(String::new())])).then(next)
    }

    /// Matches only where `next` follows.
    pub fn before(&self, next: &Self) -> Self {
        self.then(&Self::of([Piece::LookAhead])).then_spaced(next)
    }

    pub fn or(mut self, other: &Self) -> Self {
        for form in &other.forms {
            if !self.forms.contains(form) {
                self.forms.push(form.clone());
            }
        }
        self
    }

    /// Without the gaps at its ends.
    pub fn trimmed(&self) -> Self {
        self.forms.iter().fold(Self::default(), |all, form| all.or(&Self::of(trim(form).to_vec())))
    }

    /// The forms that pass a test.
    pub fn filtered(&self, test: impl Fn(&[Piece]) -> bool) -> Self {
        Self { forms: self.forms.iter().filter(|form| test(form)).cloned().collect() }
    }

    pub fn is_never(&self) -> bool {
        self.forms.is_empty()
    }

    /// The usual form, without what its placeholders stand for.
    pub fn text(&self) -> String {
        self.write("", "", 0)
    }

    pub fn write(&self, name: &str, id: &str, index: usize) -> String {
        self.forms.first().map(|form| write(form, name, id, index)).unwrap_or_default()
    }

    /// The text of every form.
    pub fn texts(&self) -> impl Iterator<Item = String> {
        self.forms.iter().map(|form| write(form, " ", " ", 0))
    }

    /// The longest match at the start of `text`. It does not depend on how much of the text had come before.
    pub fn find<'a>(&self, text: &'a str, names: &[String], is_last: bool) -> Match<'a> {
        longest(self.forms.iter().map(|form| Matcher { text, names, is_last }.walk(form, 0, "")))
    }
}

struct Matcher<'a, 'b> {
    text: &'a str,
    names: &'b [String],
    is_last: bool,
}

impl<'a> Matcher<'a, '_> {
    fn walk(&self, pieces: &[Piece], at: usize, found: &'a str) -> Match<'a> {
        let (rest, Some((piece, later))) = (&self.text[at..], pieces.split_first()) else {
            return Match::Whole(at, found);
        };
        let word = |word: &str, found| match rest.starts_with(word) {
            true => self.walk(later, at + word.len(), found),
            false if !self.is_last && word.starts_with(rest) => Match::Partial,
            false => Match::No,
        };
        let run = |least: usize, most: usize, belongs: fn(char) -> bool| {
            let end = rest.char_indices().find(|&(offset, letter)| offset >= most || !belongs(letter));
            match end.map(|(offset, _)| offset).or(self.is_last.then_some(rest.len())) {
                None => Match::Partial,
                Some(length) if length < least => Match::No,
                Some(length) => {
                    self.walk(later, at + length, if *piece == Piece::Key { &rest[..length] } else { found })
                }
            }
        };
        match piece {
            Piece::Text(text) => word(text, found),
            Piece::Name => longest(self.names.iter().map(|name| word(name, rest.get(..name.len()).unwrap_or("")))),
            Piece::Space(_) => run(0, MAX_SPACE, |letter| " \t\r\n".contains(letter)),
            Piece::Id => run(1, MAX_ID, |letter| letter.is_ascii_alphanumeric() || "_-".contains(letter)),
            Piece::Index => run(1, MAX_ID, |letter| letter.is_ascii_digit()),
            Piece::Key => run(1, MAX_KEY, |letter| !KEY_ENDS.contains(&letter)),
            Piece::LookAhead => match self.walk(later, at, found) {
                Match::Whole(..) => Match::Whole(at, found),
                other => other,
            },
        }
    }
}

fn longest<'a>(matches: impl Iterator<Item = Match<'a>>) -> Match<'a> {
    let rank = |found: &Match| match found {
        Match::No => 0,
        Match::Whole(length, _) => length + 1,
        Match::Partial => usize::MAX,
    };
    matches.max_by_key(rank).unwrap_or(Match::No)
}

/// Models vary the whitespace around tags and around JSON's punctuation.
fn pieces_of(word: &str) -> Vec<Piece> {
    let (gap, text) = (Piece::Space(String::new()), Piece::Text(word.to_owned()));
    match word {
        _ if word.trim().is_empty() => vec![Piece::Space(word.to_owned())],
        _ if is_tag(word) || "{}[],:".contains(word) => vec![gap.clone(), text, gap],
        _ => vec![text],
    }
}

fn push(form: &mut Vec<Piece>, piece: Piece) {
    let is_word = |piece: &Piece| match piece {
        Piece::Text(text) => text.chars().all(is_in_word),
        _ => matches!(piece, Piece::Name | Piece::Id),
    };
    match (form.as_mut_slice(), piece) {
        ([.., Piece::Space(space)], Piece::Space(more)) => *space += &more,
        // Two words must not run together.
        ([.., before, Piece::Space(space)], piece) if !space.is_empty() && is_word(before) && is_word(&piece) => {
            let first = Piece::Text(space.remove(0).into());
            form.insert(form.len() - 1, first);
            form.push(piece);
        }
        (_, piece) => form.push(piece),
    }
}

fn write(form: &[Piece], name: &str, id: &str, index: usize) -> String {
    let index = index.to_string();
    let texts = form.iter().map(|piece| match piece {
        Piece::Text(text) | Piece::Space(text) => text.as_str(),
        Piece::Name | Piece::Key => name,
        Piece::Id => id,
        Piece::Index => &index,
        Piece::LookAhead => "",
    });
    texts.collect()
}

pub fn trim(mut form: &[Piece]) -> &[Piece] {
    while let [Piece::Space(_), rest @ ..] | [rest @ .., Piece::Space(_)] = form {
        form = rest;
    }
    form
}

impl Piece {
    pub fn is_tag(&self) -> bool {
        matches!(self, Self::Text(text) if is_tag(text))
    }

    pub fn is(&self, word: &str) -> bool {
        matches!(self, Self::Text(text) if text == word)
    }
}

/// Cuts a text into tags, words, runs of whitespace and single other characters.
pub fn words(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let first = text.chars().next()?;
        let run = |belongs: fn(char) -> bool| belongs(first).then(|| text.find(|c| !belongs(c)).unwrap_or(text.len()));
        let length = tag_length(text).or(run(char::is_whitespace)).or(run(is_in_word)).unwrap_or(first.len_utf8());
        let word;
        (word, text) = text.split_at(length);
        Some(word)
    })
}

/// Whether it looks like `<tool_call>`, `<|end|>` or `[TOOL_CALLS]`.
pub fn is_tag(word: &str) -> bool {
    tag_length(word) == Some(word.len())
}

fn tag_length(text: &str) -> Option<usize> {
    let inner = text.get(1..)?;
    let (length, close) = match &text[..1] {
        "<" => (inner.find(|letter: char| letter.is_whitespace() || "<>=\"«".contains(letter))?, '>'),
        "[" => (inner.find(|letter: char| !letter.is_ascii_uppercase() && !"_/ ".contains(letter))?, ']'),
        _ => return None,
    };
    (inner[length..].starts_with(close) && !inner[..length].trim().is_empty()).then_some(length + 2)
}

fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}
