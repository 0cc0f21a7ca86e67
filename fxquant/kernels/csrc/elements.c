/* Partial and strided vectors, kept out of line so that inner loops stay small. */
#include "elements.h"

INLINE void copy_strided(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count,
                         int64_t size) {
    for (int64_t i = 0; i < count; i++, to += to_step, from += from_step) {
        if (size == 4)
            memcpy(to, from, 4);
        else if (size == 2)
            memcpy(to, from, 2);
        else
            *to = *from;
    }
}

vf load_part(const char *p, int64_t type, const codec *grid, int64_t count, int64_t stride) {
    char dense[sizeof(vf)] = {0};
    int64_t size = element_size(type);
    copy_strided(dense, size, p, stride * size, MIN(count, LANES), size);
    return load_whole(dense, type, *grid);
}

void store_part(char *p, int64_t type, const codec *grid, vf x, int64_t count, int64_t stride) {
    char dense[sizeof(vf)];
    int64_t size = element_size(type);
    store_whole(dense, type, *grid, x);
    copy_strided(p, stride * size, dense, size, MIN(count, LANES), size);
}
