// A schedule lists the tiles of all sequences, those with the most work first.
//
// A tile is some neighbouring rows of one sequence: queries, or for the keys' gradients keys. Its
// *others* are the keys that those queries see, or the queries that see those keys.

struct alignas(16) Tile {
  int first, end;  // Its first row, and where its sequence ends.
  int start, stop;  // The others that any of its rows meets.
  int shift;  // Row r stands at the other r + shift.
  int unit, key_head;  // Which of the heads. Only a kernel that works on the tile fills these in.
};

struct Schedule {
  int count;
  u32 taken;  // How often blocks have asked for work. Each kernel leaves it at zero.
  Tile tiles[1];
};

// How many others before and after its own place a row meets.
struct Reach {
  int before, after;
};
