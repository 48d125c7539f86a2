/* A *band* is the values within some distance of a centre, compared in double. Its *reach* is the
 * bits of half that distance, so that reaches can be searched as integers. */
#ifndef NT_BASE_BAND_H
#define NT_BASE_BAND_H

#include "base/key.h"

#define NT_LONGEST_REACH 0x7f7fffffU

NT_INLINE double nt_radius_of(uint32_t reach) {
    return 2.0 * (double)nt_bits_float(reach);
}

/* The part of the window that is in the band. */
NT_INLINE nt_window nt_band(nt_window window, double centre, uint32_t reach) {
    const double radius = nt_radius_of(reach);
    return nt_window_at_most(nt_window_at_least(window, centre - radius), centre + radius);
}

NT_INLINE bool nt_band_holds(double centre, uint32_t reach, float value) {
    const double radius = nt_radius_of(reach);
    return (centre - radius <= (double)value) & (centre + radius >= (double)value);
}

/* A value's reach is the shortest whose band holds it. That is its rounded distance or the next.
 * Only the float nearest to the centre can be so near that the band's own rounding matters. */
typedef struct nt_centre {
    double value;
    float nearest;
    uint32_t reach_of_nearest;
} nt_centre;

NT_INLINE nt_centre nt_centre_at(double value) {
    nt_centre centre = {value, (float)value, 0};
    NT_NO_UNROLL
    for (uint32_t most = NT_LONGEST_REACH; centre.reach_of_nearest < most;) {
        const uint32_t middle = centre.reach_of_nearest + (most - centre.reach_of_nearest) / 2;
        const bool holds = nt_band_holds(value, middle, centre.nearest);
        most = holds ? middle : most;
        centre.reach_of_nearest = holds ? centre.reach_of_nearest : middle + 1;
    }
    return centre;
}

NT_INLINE uint32_t nt_reach_of(nt_centre centre, float value) {
    const uint32_t near = nt_float_bits(fabsf((float)(0.5 * ((double)value - centre.value))));
    const uint32_t reach = near + !nt_band_holds(centre.value, near, value);
    return value == centre.nearest ? centre.reach_of_nearest : reach;
}

#endif
